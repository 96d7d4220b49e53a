import pytest

from clserve.workers.actors.device_claim import gpu_masks


@pytest.mark.parametrize(
    ("environment", "gpu_id", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1"}, "1", ("1", "1", "1")),
        ({"HIP_VISIBLE_DEVICES": "5"}, "5", ("5", "5", "5")),
        ({"CUDA_VISIBLE_DEVICES": "1", "GPU_DEVICE_ORDINAL": "1,2"}, "1", ("1", "2", "1")),
        ({"CUDA_VISIBLE_DEVICES": "1", "ZE_AFFINITY_MASK": "0.0,0.1"}, "1", ("1", "1", "0.1")),
        ({"CUDA_VISIBLE_DEVICES": "GPU-ab"}, "GPU-ab", ("GPU-ab", None, None)),
    ],
    ids=["declared", "detected AMD", "a part of the node", "Intel tiles", "UUID"],
)
def test_each_vendors_driver_is_shown_the_nodes_second_gpu_alone(environment, gpu_id, expected):
    masked = environment | gpu_masks(environment, gpu_id, position=1)
    assert tuple(map(masked.get, ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"))) == expected
