import pytest
import ray

from clserve import DeviceError, Pool, devices
from tests.support.scraping import Scrape
from tests.support.workload import CONV, assert_right, batches, wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus(shared_ray):
    """How many GPUs Ray counts."""
    if not (count := int(ray.cluster_resources().get("GPU", 0))):
        pytest.skip("Ray does not detect this machine's GPU")
    return count


def wait_for_free_gpus(count):
    wait_until(lambda: ray.available_resources().get("GPU", 0) == pytest.approx(count, abs=1e-3))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 2e-3), ("fp16", 2e-3)])
def test_one_worker_for_each_gpu_reserved_through_ray(gpus, precision, tolerance):
    inputs = batches(24, size=96)
    with Pool(precision=precision, metrics_port=0) as pool:
        addresses = sorted(str(worker.device.address) for worker in pool.workers)
        assert addresses == sorted(str(device.address) for device in devices() if device.kind == "gpu")
        wait_for_free_gpus(0)
        assert_right(pool.map(CONV, inputs, timeout=30), inputs, tolerance)
        assert Scrape(pool.metrics_url).total("clserve_device_busy_seconds_total") > 0
    wait_for_free_gpus(gpus)


def test_more_workers_than_gpus_share_them_and_leave_none_for_another_pool(gpus):
    with Pool(3 * gpus, "gpu") as pool:
        assert [worker.device.kind for worker in pool.workers] == ["gpu"] * 3 * gpus
        assert_right(pool.map(CONV, batches(24)), batches(24))
        with pytest.raises(DeviceError, match="reserved"):
            Pool(device="gpu")


def test_two_pools_take_half_a_gpu_each(gpus):
    with Pool(1, "gpu", gpus_per_worker=0.5) as first, Pool(1, "gpu", gpus_per_worker=0.5) as second:
        wait_for_free_gpus(gpus - 1)
        for pool in (first, second):
            assert_right(pool.map(CONV, batches(4)), batches(4))
