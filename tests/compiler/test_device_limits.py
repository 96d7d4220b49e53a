"""The benchmark networks, planned for the limits of devices that the machine need not have."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import onnx
import pytest

import clserve
from clserve.compiler.launch_list import compile_graph
from clserve.graph.tracing import graph_of
from clserve.kernels.launch import Constant
from clserve.ops.spec import FLOAT32, Spec
from clserve.runtime.build.programs import Programs
from clserve.runtime.device.capacity import Capacity
from clserve.runtime.device.opencl import cl
from clserve.runtime.device.traits import target_of
from tests.support.guarded import random_array, session
from tests.support.needs import library
from tests.support.quantizing import quantized

pytestmark = pytest.mark.full


class Limits(NamedTuple):
    items: int  # of one work-group
    local_kb: int
    capability: tuple[int, int] | None  # NVIDIA's
    allocation_mb: int
    image_side: int
    local_type: int = cl.device_local_mem_type.LOCAL


GLOBAL = cl.device_local_mem_type.GLOBAL
# From clinfo's reports, except NVIDIA's local memory. The largest allocation depends on the board: the A100 has 40 GB
# and the Radeon 8 GB. For the L4 and a Mali with 2 GB it is a quarter of the memory, the least that OpenCL 1.2 allows.
DEVICES = {
    "T4": Limits(1024, 64, (7, 5), 3732, 32768),
    "A100": Limits(1024, 163, (8, 0), 10134, 32768),
    "L4": Limits(1024, 99, (8, 9), 5500, 32768),
    "Radeon": Limits(256, 64, None, 6949, 16384),
    "Arc": Limits(1024, 64, None, 4095, 16384),
    "Mali": Limits(256, 32, None, 512, 65536, GLOBAL),
    "Mali, for kernels with many registers": Limits(64, 32, None, 512, 65536, GLOBAL),
    "Adreno": Limits(1024, 32, None, 1024, 16384),
}


def made_up(name):
    items, local_kb, capability, allocation_mb, image_side, local_type = DEVICES[name]
    return SimpleNamespace(
        name=name,
        vendor="A vendor",
        type=cl.device_type.GPU,
        platform=SimpleNamespace(name="NVIDIA CUDA" if capability else "Another"),
        extensions="cl_nv_device_attribute_query" * bool(capability),
        compute_capability_major_nv=capability and capability[0],
        compute_capability_minor_nv=capability and capability[1],
        native_vector_width_float=1,
        max_compute_units=40,
        max_parameter_size=1024,
        max_work_group_size=items,
        max_work_item_sizes=[items] * 3,
        local_mem_size=(48 if capability else local_kb) << 10,
        local_mem_type=local_type,
        max_mem_alloc_size=allocation_mb << 20,
        image_support=True,
        image2d_max_width=image_side,
        image2d_max_height=image_side,
    )


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    library("torchvision")
    from benchmarks.headline.networks import MAKERS, export, network

    models = [onnx.load(export(network(name), tmp_path_factory.mktemp("net") / "model.onnx")) for name in MAKERS]
    models.append(quantized(models[0], "QDQ", [random_array(0, (1, 3, 64, 64))]))
    return [clserve.load(model) for model in models]


def planned(network, device):
    """For a batch of 32, or for the slice of it that the device can allocate."""

    @functools.cache
    def compile_for(rows):
        return compile_graph(graph_of(network, Spec((rows, 3, 224, 224), FLOAT32)), "NCHW", target_of(device, "fp16"))

    capacity = Capacity(device.max_mem_alloc_size, call_bytes=device.max_mem_alloc_size * 4 // 3)
    return compile_for(capacity.rows_at_once(32, lambda *_: network.rows_independent, compile_for))


@functools.cache
def local_bytes(program):
    """As this machine's compiler counts them, unless only NVIDIA's can build it."""
    if program.kernel_name.startswith("tensor_core"):
        macros = dict(program.defines)
        stages = macros["STAGES"] * (macros["TILE_M"] + macros["TILE_N"]) * 128
        result_bytes = 0 if macros["QUANTIZED"] else 2 if macros["OUT_IS_HALF"] else 4
        return max(stages, macros["TILE_M"] * (macros["TILE_N"] + 8) * result_bytes)
    if "\n    local " not in program.source:
        return 0
    context = session()._engine._memory.context
    portable = program._replace(defines=tuple((name, 0 if name == "HAS_PTX" else x) for name, x in program.defines))
    with Programs(context).building([portable]) as get:
        kernel = cl.Kernel(get(portable)[0], program.kernel_name)
    return kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, context.devices[0])


@pytest.mark.parametrize("name", DEVICES)
def test_every_launch_fits(networks, name):
    limits, device = DEVICES[name], made_up(name)
    launch_lists = [planned(network, device) for network in networks]
    launches = [launch for each in launch_lists for launch in each.launches]
    assert max(launch.group_size for launch in launches) <= limits.items
    assert 4 << 10 < max(local_bytes(launch.program) for launch in launches) <= limits.local_kb << 10

    weights = {x for launch in launches for x in launch.arguments if isinstance(x, Constant) and x.image}
    stored = [(x.image, x.make().nbytes) for x in weights]
    stored += [(x.image, x.nbytes) for each in launch_lists for x in each.memories]
    assert max(nbytes for _, nbytes in stored) <= device.max_mem_alloc_size
    sides = [max(image.width, nbytes // image.row_bytes) for image, nbytes in stored if image]
    assert max(sides, default=0) <= limits.image_side

    floats = {launch.program.kernel_name for launch in launches if not launch.node.is_integer}
    if name.startswith(("Mali", "Adreno")):
        assert floats & {"texture", "tiled"} == {"texture"}
    else:
        assert not sides
        assert floats & {"tensor_core", "tiled"} == {"tensor_core" if limits.capability else "tiled"}


@pytest.mark.parametrize("name", ["Tesla T4", "GeForce RTX 2060", "GeForce GTX 1660", "Quadro T1000", "GeForce MX450"])
def test_which_turing_gpus_have_tensor_cores(name):
    device = SimpleNamespace(**vars(made_up("T4")) | {"name": name})
    assert target_of(device, "fp16").tensor_cores == (name in ("Tesla T4", "GeForce RTX 2060"))


@pytest.mark.parametrize(
    ("changes", "prefers_images"),
    [
        ({}, False),
        ({"local_mem_type": GLOBAL}, True),
        ({"vendor": "QUALCOMM"}, True),
        ({"local_mem_type": GLOBAL, "image_support": False}, False),
        ({"local_mem_type": GLOBAL, "type": cl.device_type.CPU}, False),
        ({"local_mem_type": GLOBAL, "platform": SimpleNamespace(name="rusticl")}, False),
        ({"name": "Mali-G610 (Panfrost)", "platform": SimpleNamespace(name="rusticl")}, True),
    ],
)
def test_which_devices_prefer_images(changes, prefers_images):
    device = SimpleNamespace(**vars(made_up("Radeon")) | changes)
    assert target_of(device, "fp32").prefers_images == prefers_images
