import pytest

from clserve import DeviceError, InputError
from clserve.cluster.gpu_masks import gpu_masks
from clserve.cluster.node import Node
from clserve.runtime.devices import Device
from clserve.workers.placement import Seat, choose_device, plan_elastic_seats, plan_seats


def device(index, name, kind="gpu", vendor="NVIDIA"):
    return Device(
        index=index,
        name=name,
        kind=kind,
        vendor=vendor,
        platform=vendor,
        driver="1",
        compute_units=8,
        memory_bytes=1 << 30,
        address=None,
    )


def node(name="a", gpus=(), cores=8, ray_gpus=None, free=None):
    found = [device(index, gpu) for index, gpu in enumerate(gpus)]
    ray_gpus = len(gpus) if ray_gpus is None else ray_gpus
    devices = (*found, device(len(found), "Xeon", "cpu", "Intel"))
    return Node(name, devices, cores, ray_gpus, ray_gpus if free is None else free)


def plan(*nodes, device="auto", workers=None, gpus_per_worker=1, joined=False):
    return plan_seats(nodes, device=device, workers=workers, gpus_per_worker=gpus_per_worker, joined=joined)


def test_one_worker_for_each_free_gpu():
    seats = plan(node("a", ["H100"] * 4, free=2), node("b", ["H100"]), node("cpu only"))
    assert seats == [Seat("gpu", "a", 1), Seat("gpu", "a", 1), Seat("gpu", "b", 1)]


@pytest.mark.parametrize(
    ("gpus", "workers", "shares"),
    [(1, 3, [0.3333] * 3), (2, 1, [1]), (3, 4, [0.5, 0.5, 1, 1]), (2, 5, [0.3333] * 5)],
)
def test_more_workers_than_gpus_share_them(gpus, workers, shares):
    assert [seat.gpus for seat in plan(node(gpus=["H100"] * gpus), workers=workers)] == shares


def test_a_fraction_fits_beside_another_pool():
    assert plan(node(gpus=["H100"], free=0.5), gpus_per_worker=0.5) == [Seat("gpu", "a", 0.5)]


def test_gpus_that_ray_does_not_count_are_used_without_a_reservation():
    home = node(gpus=["Radeon", "Radeon"], ray_gpus=0)
    seats = plan(home)
    assert [seat.gpus for seat in seats] == [0, 0]
    assert [choose_device(seat, home.devices, []).index for seat in seats] == [0, 1]


def test_a_choice_among_a_nodes_gpus_is_not_left_to_ray():
    home = node(gpus=["H100", "T4"])
    (seat,) = plan(home, device="T4")
    assert (seat.gpus, choose_device(seat, home.devices, []).name) == (0, "T4")


def test_a_worker_takes_the_gpu_that_ray_gave_it():
    seat = Seat("gpu", "a", 1)
    assert choose_device(seat, node(gpus=["first", "second"]).devices, [1]).name == "second"
    hidden_by_the_driver = [device(0, "second"), device(1, "integrated", vendor="Intel")]
    assert choose_device(seat, hidden_by_the_driver, ["1"]).name == "second"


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
def test_each_makers_driver_is_shown_the_nodes_second_gpu_alone(environment, gpu_id, expected):
    masked = environment | gpu_masks(environment, gpu_id, position=1)
    assert tuple(map(masked.get, ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"))) == expected


def elastic(*nodes, least, most, joined):
    return plan_elastic_seats(nodes, device="auto", least=least, most=most, gpus_per_worker=1, joined=joined)


def test_an_elastic_pool_asks_a_joined_cluster_for_more_gpus_and_shares_a_private_ones():
    home = node(gpus=["H100"])
    assert elastic(home, least=1, most=3, joined=True) == [Seat("gpu", "a", 1), *[Seat("gpu", None, 1)] * 2]
    assert elastic(home, least=1, most=2, joined=False) == [Seat("gpu", "a", 0.5)] * 2


def test_an_elastic_pool_fills_every_node_before_it_shares_one():
    assert [seat.node for seat in elastic(node("a"), node("b"), least=1, most=4, joined=True)] == list("abab")


def test_auto_warns_when_it_settles_for_the_cpu(caplog):
    assert plan(node(gpus=["H100"], free=0)) == [Seat("cpu", "a", threads=8)]
    assert "all reserved" in caplog.text


def test_gpu_never_becomes_a_cpu():
    with pytest.raises(DeviceError):
        plan(node(), device="gpu")
    with pytest.raises(DeviceError, match="reserved"):
        plan(node(gpus=["H100"], free=0), device="gpu")
    assert plan(node(), device="gpu", workers=2, joined=True) == [Seat("gpu", None, 1)] * 2


def test_one_cpu_worker_for_each_node_that_has_cpus():
    seats = plan(node("head", cores=0), node("a"), node("b", cores=2))
    assert [(seat.node, seat.threads) for seat in seats] == [("a", 8), ("b", 2)]


@pytest.mark.parametrize(("workers", "threads"), [(1, [8]), (3, [3, 3, 2]), (9, [1] * 9)])
def test_cpu_workers_divide_the_cores(workers, threads):
    assert [seat.threads for seat in plan(node(), workers=workers)] == threads


def test_cpu_workers_spread_by_the_size_of_each_node():
    seats = plan(node("small", cores=4), node("large", cores=12), workers=4)
    assert sorted((seat.node, seat.threads) for seat in seats) == [("large", 4)] * 3 + [("small", 4)]


@pytest.mark.parametrize("index", [0, "0"])
def test_an_index_is_for_one_machine(index):
    with pytest.raises(InputError, match="2 nodes"):
        plan(node("a"), node("b"), device=index)
