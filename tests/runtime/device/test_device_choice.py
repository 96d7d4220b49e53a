import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from clserve import DeviceError, InputError, Session
from clserve.runtime.device import discovery, opencl
from clserve.runtime.devices import matching_devices
from clserve.runtime.pocl import cpu_target
from tests.support.made_up import CPU, NVIDIA, SIMULATOR
from tests.support.processes import ask

OTHER_CPU = replace(CPU, name="pthread-haswell", driver="3.1")


def numbered(*devices):
    return [replace(device, index=index) for index, device in enumerate(devices)]


@pytest.mark.parametrize(
    ("spec", "indices"),
    [
        ("auto", [0, 1]),
        ("GPU", [0, 1]),
        ("cpu", [2]),
        ("4090", [0, 1]),
        ("pthread", [2]),
        ("Haswell", [3]),
        ("oclgrind", [4]),
        (1, [1]),
        ("3", [3]),
    ],
)
def test_a_spec_selects_every_matching_gpu_or_else_one_cpu(spec, indices):
    found = matching_devices(spec, numbered(NVIDIA, NVIDIA, CPU, OTHER_CPU, SIMULATOR))
    assert [device.index for device in found] == indices


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_simulator_runs_only_when_named(kind):
    simulator = replace(SIMULATOR, kind=kind)
    assert matching_devices("auto", numbered(simulator, CPU))[0].name == CPU.name
    for spec in ("auto", kind):
        with pytest.raises(DeviceError, match="Oclgrind"):
            matching_devices(spec, [simulator])


def test_gpu_never_selects_a_cpu_with_gpu_in_its_name():
    with pytest.raises(DeviceError, match=r"nvidia\.icd"):
        matching_devices("gpu", [replace(CPU, name="Ryzen with GPU")])


@pytest.mark.parametrize("spec", [1, -1, "radeon"])
def test_no_match_lists_the_devices(spec):
    with pytest.raises(DeviceError, match="0: pthread-AMD EPYC"):
        matching_devices(spec, [CPU])


@pytest.mark.parametrize("spec", ["", None, True, 0.0])
def test_a_spec_of_another_type_is_refused(spec):
    with pytest.raises(InputError, match="device must be"):
        matching_devices(spec, [CPU])


def handle(name, platform="Some platform", version="", gpu=False, bus=None, **changes):
    fields = {
        "name": name,
        "type": opencl.cl.device_type.GPU if gpu else opencl.cl.device_type.CPU,
        "platform": SimpleNamespace(name=platform, version=version),
        "vendor": "Some vendor",
        "vendor_id": 1,
        "opencl_c_version": "OpenCL C 1.2",
        "driver_version": "1",
        "available": True,
        "compiler_available": True,
        "host_unified_memory": not gpu,
        "max_compute_units": 8,
        "max_clock_frequency": 1000,
        "global_mem_size": 1 << 30,
        "extensions": "" if bus is None else "cl_nv_device_attribute_query",
    }
    return SimpleNamespace(**fields | changes, pci_domain_id_nv=0, pci_bus_id_nv=bus, pci_slot_id_nv=0)


@pytest.fixture
def discover(monkeypatch):
    def among(*handles):
        monkeypatch.setattr(discovery, "all_devices", lambda: handles)
        return list(discovery.discover.__wrapped__())

    return among


def test_the_ranking_ignores_the_order_in_which_drivers_load(discover):
    ranked = [
        handle("discrete", gpu=True),
        handle("integrated", gpu=True, host_unified_memory=True, max_compute_units=96),
        handle("pip's", version=cpu_target._BUILD),
        handle("newer", driver_version="4"),
        handle("older"),
        handle("simulator", platform="Oclgrind", gpu=True),
    ]
    for order in itertools.permutations(ranked):
        assert [(device.index, device.name) for device in discover(*order)] == list(enumerate(h.name for h in ranked))


def test_a_device_that_is_listed_twice_counts_once(discover):
    found = discover(*[handle("cpu"), handle("twin", gpu=True, bus=2), handle("twin", gpu=True, bus=1)] * 2)
    assert [device.address for device in found] == ["0000:02:00", "0000:01:00", None]


def test_equal_gpus_without_an_address_all_stay(discover):
    assert len(discover(handle("twin", gpu=True), handle("twin", gpu=True))) == 2


def test_a_device_that_cannot_compile_is_left_out(discover):
    assert discover(handle("busy", available=False), handle("binaries only", compiler_available=False)) == []


def test_a_driver_without_opencl_c_1_2_is_left_out(discover):
    assert discover(handle("radeon", "Clover", gpu=True, opencl_c_version="OpenCL C 1.1 ")) == []


def test_a_card_under_several_drivers_counts_once(discover):
    others = [handle("other", platform, gpu=True, vendor_id=2) for platform in ("clvk", "rusticl")]
    found = discover(handle("navi", "rusticl", gpu=True), handle("gfx", "AMD APP", gpu=True), *others)
    assert {(device.name, device.platform) for device in found} == {("gfx", "AMD APP"), ("other", "rusticl")}


def test_emulators_and_accelerators_are_no_gpus_and_come_last(discover):
    fpga = handle("card", type=opencl.cl.device_type.ACCELERATOR, max_compute_units=64)
    found = discover(fpga, handle("llvmpipe (LLVM 15)", gpu=True, max_compute_units=32), handle("cpu"))
    assert [(device.name[:4], device.kind) for device in found] == [("cpu", "cpu"), ("card", "cpu"), ("llvm", "cpu")]


def test_a_gpu_needs_no_folder_to_build_in(monkeypatch):
    def no_folder():
        raise DeviceError("no folder")

    gpu = handle("gpu", gpu=True, int_ptr=0, native_vector_width_float=1)
    gpu.version = "OpenCL 3.0"
    monkeypatch.setattr(opencl, "scratch_folder", no_folder)
    monkeypatch.setattr(opencl, "_list_devices", lambda **_: [handle("cpu", "Portable Computing Language"), gpu])
    assert opencl._load() == [gpu]


def test_a_forked_child_gets_an_error_and_leaves_its_parent_working(warm_cache):
    script = """
        import signal

        pad()
        reader, writer = os.pipe()
        if not os.fork():
            signal.alarm(60)  # ends the child if it hangs
            os.write(writer, json.dumps([refusal(pad), refusal(clserve.Session)]).encode())
            sys.exit()
        os.close(writer)
        errors = json.load(os.fdopen(reader))
        status = os.wait()[1]
        from clserve.runtime.device.opencl import scratch_folder
        answer(errors, status, scratch_folder().exists(), pad())
    """
    errors, *parent = ask(script, warm_cache)
    assert all("forked" in error and "spawn" in error for error in errors)
    assert parent == [0, True, "memory"]


def test_a_refused_context_is_explained(monkeypatch):
    def refuse(_):
        raise opencl.cl.RuntimeError("Context failed: OUT_OF_HOST_MEMORY")

    monkeypatch.setattr(opencl.cl, "Context", refuse)
    with pytest.raises(DeviceError, match=r"OUT_OF_HOST_MEMORY.*as many sessions and workers as its driver allows"):
        Session("cpu")
