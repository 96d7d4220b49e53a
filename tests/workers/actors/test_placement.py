import pytest

from clserve import DeviceError, InputError
from clserve.cluster.nodes import ClusterNode
from clserve.runtime.devices import Device, matching_devices
from clserve.workers.actors.device_claim import choose_device
from clserve.workers.actors.placement import Placement, plan_autoscaling, plan_placements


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
    return ClusterNode(name, devices, cores, ray_gpus, ray_gpus if free is None else free)


def plan(*nodes, device="auto", workers=None, gpus_per_worker=1, joined=False):
    return plan_placements(nodes, device=device, workers=workers, gpus_per_worker=gpus_per_worker, joined=joined)


def chosen(placement, devices, gpu_ids):
    return choose_device(matching_devices(placement.device, devices), gpu_ids, placement.ordinal)


def test_one_worker_for_each_free_gpu():
    placements = plan(node("a", ["H100"] * 4, free=2), node("b", ["H100"]), node("cpu only"))
    assert placements == [Placement("gpu", "a", 1), Placement("gpu", "a", 1), Placement("gpu", "b", 1)]


@pytest.mark.parametrize(
    ("gpus", "workers", "shares"),
    [(1, 3, [0.3333] * 3), (2, 1, [1]), (3, 4, [0.5, 0.5, 1, 1]), (2, 5, [0.3333] * 5)],
)
def test_more_workers_than_gpus_share_them(gpus, workers, shares):
    assert [placement.gpus for placement in plan(node(gpus=["H100"] * gpus), workers=workers)] == shares


def test_a_fraction_fits_beside_another_pool():
    assert plan(node(gpus=["H100"], free=0.5), gpus_per_worker=0.5) == [Placement("gpu", "a", 0.5)]


def test_gpus_that_ray_does_not_count_are_used_without_a_reservation():
    machine = node(gpus=["Radeon", "Radeon"], ray_gpus=0)
    placements = plan(machine)
    assert [placement.gpus for placement in placements] == [0, 0]
    assert [chosen(placement, machine.devices, []).index for placement in placements] == [0, 1]


def test_a_choice_among_a_nodes_gpus_is_not_left_to_ray():
    machine = node(gpus=["H100", "T4"])
    (placement,) = plan(machine, device="T4")
    assert (placement.gpus, chosen(placement, machine.devices, []).name) == (0, "T4")


def test_a_worker_takes_the_gpu_that_ray_gave_it():
    placement = Placement("gpu", "a", 1)
    assert chosen(placement, node(gpus=["first", "second"]).devices, [1]).name == "second"
    hidden_by_the_driver = [device(0, "second"), device(1, "integrated", vendor="Intel")]
    assert chosen(placement, hidden_by_the_driver, ["1"]).name == "second"


def plan_range(*nodes, min_workers, max_workers, joined):
    return plan_autoscaling(nodes, device="auto", workers=(min_workers, max_workers), gpus_per_worker=1, joined=joined)


def test_an_autoscaling_pool_asks_a_joined_cluster_for_more_gpus_and_shares_a_private_ones():
    machine = node(gpus=["H100"])
    assert plan_range(machine, min_workers=1, max_workers=3, joined=True) == [
        Placement("gpu", "a", 1),
        *[Placement("gpu", None, 1)] * 2,
    ]
    assert plan_range(machine, min_workers=1, max_workers=2, joined=False) == [Placement("gpu", "a", 0.5)] * 2


def test_an_autoscaling_pool_fills_every_node_before_it_shares_one():
    assert [
        placement.node for placement in plan_range(node("a"), node("b"), min_workers=1, max_workers=4, joined=True)
    ] == list("abab")


def test_auto_warns_when_it_settles_for_the_cpu(caplog):
    assert plan(node(gpus=["H100"], free=0)) == [Placement("cpu", "a", threads=8)]
    assert "all reserved" in caplog.text


def test_gpu_never_becomes_a_cpu():
    with pytest.raises(DeviceError):
        plan(node(), device="gpu")
    with pytest.raises(DeviceError, match="reserved"):
        plan(node(gpus=["H100"], free=0), device="gpu")
    assert plan(node(), device="gpu", workers=2, joined=True) == [Placement("gpu", None, 1)] * 2


def test_one_cpu_worker_for_each_node_that_has_cpus():
    placements = plan(node("head", cores=0), node("a"), node("b", cores=2))
    assert [(placement.node, placement.threads) for placement in placements] == [("a", 8), ("b", 2)]


@pytest.mark.parametrize(("workers", "threads"), [(1, [8]), (3, [3, 3, 2]), (9, [1] * 9)])
def test_cpu_workers_divide_the_cores(workers, threads):
    assert [placement.threads for placement in plan(node(), workers=workers)] == threads


def test_cpu_workers_spread_by_the_size_of_each_node():
    placements = plan(node("small", cores=4), node("large", cores=12), workers=4)
    assert sorted((placement.node, placement.threads) for placement in placements) == [("large", 4)] * 3 + [
        ("small", 4)
    ]


@pytest.mark.parametrize("index", [0, "0"])
def test_an_index_is_for_one_machine(index):
    with pytest.raises(InputError, match="2 nodes"):
        plan(node("a"), node("b"), device=index)
