"""The benchmark networks, planned for the limits of devices that the machine need not have."""

import functools
from types import SimpleNamespace

import onnx
import pytest

import clserve
from clserve.compiler.launch_list import compile_graph
from clserve.graph.tracing import graph_of
from clserve.ops.spec import FLOAT32, Spec
from clserve.runtime.build.programs import Programs
from clserve.runtime.device.opencl import cl
from clserve.runtime.device.traits import target_of
from tests.support.guarded import random_array, session
from tests.support.needs import library
from tests.support.quantizing import quantized

pytestmark = pytest.mark.full

# The work-items and KB of local memory of one group, and NVIDIA's compute capability.
DEVICES = {
    "T4": (1024, 64, (7, 5)),
    "A100": (1024, 163, (8, 0)),
    "L4": (1024, 99, (8, 9)),
    "Radeon": (256, 64, None),
    "Arc": (1024, 64, None),
    "Mali": (256, 32, None),
    "Mali, for kernels with many registers": (64, 32, None),
    "Adreno": (1024, 32, None),
}


def made_up(items, local_kb, capability):
    return SimpleNamespace(
        name="GPU",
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
    )


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    library("torchvision")
    from benchmarks.headline.networks import MAKERS, export, network

    models = [onnx.load(export(network(name), tmp_path_factory.mktemp("net") / "model.onnx")) for name in MAKERS]
    models.append(quantized(models[0], "QDQ", [random_array(0, (1, 3, 64, 64))]))
    return [graph_of(clserve.load(model), Spec((32, 3, 224, 224), FLOAT32)) for model in models]


@functools.cache
def local_bytes(program):
    """As this machine's compiler counts them, unless only NVIDIA's can build it."""
    if program.kernel_name.startswith("tensor_core"):
        macros = dict(program.defines)
        stages = macros["STAGES"] * (macros["TILE_M"] + macros["TILE_N"]) * 128
        return max(stages, macros["TILE_M"] * (macros["TILE_N"] + 8) * 4)
    if "\n    local " not in program.source:
        return 0
    context = session()._engine._memory.context
    portable = program._replace(defines=tuple((name, 0 if name == "HAS_PTX" else x) for name, x in program.defines))
    with Programs(context).building([portable]) as get:
        kernel = cl.Kernel(get(portable)[0], program.kernel_name)
    return kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, context.devices[0])


@pytest.mark.parametrize("name", DEVICES)
def test_every_launch_fits(graphs, name):
    items, local_kb, _ = DEVICES[name]
    target = target_of(made_up(*DEVICES[name]), "fp16")
    launches = [launch for graph in graphs for launch in compile_graph(graph, "NCHW", target).launches]
    assert max(launch.group_size for launch in launches) <= items
    assert 4 << 10 < max(local_bytes(launch.program) for launch in launches) <= local_kb << 10
