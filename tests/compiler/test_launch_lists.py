"""Launches as plain data, for devices that the machine need not have."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clserve
from clserve import ops
from clserve.compiler.launch_list import compile_graph
from clserve.compiler.memory_planning import share_scratch
from clserve.compiler.registry import LOWERINGS
from clserve.graph.graph import Primitive
from clserve.graph.onnx.importer import Network
from clserve.graph.primitives import Dequantize, Quantize
from clserve.graph.target import Target
from clserve.graph.tracing import graph_of
from clserve.kernels.launch import Launch, Memory, divisor
from clserve.ops.spec import FLOAT32, Spec
from tests.support.guarded import session
from tests.support.text import parse

CPU = Target(is_cpu=True, vector_width=8, compute_units=2)
GPU = Target(is_cpu=False, vector_width=4, compute_units=60, precision="fp16")
NVIDIA = Target(is_cpu=False, vector_width=4, compute_units=132, tensor_cores=True, precision="tf32")


def programs(op, shape, target, layout="NHWC"):
    launch_list = compile_graph(graph_of(op, Spec(shape, FLOAT32)), layout, target)
    return [launch.program for launch in launch_list.launches]


@pytest.mark.parametrize(
    ("target", "groups", "kernel"),
    [
        (CPU, 1, "simd_winograd"),
        (CPU, 2, "simd"),
        (GPU, 1, "tiled"),
        (NVIDIA, 1, "tensor_core"),
        (NVIDIA, 32, "tiled"),
        (NVIDIA, 64, "depthwise"),
    ],
)
def test_conv_bn_and_activation_are_one_launch_of_the_right_family(target, groups, kernel):
    op = ops.ConvBN(weight=np.ones((64, 64 // groups, 3, 3)), groups=groups, mean=0, var=1, activation="silu")
    assert [program.kernel_name for program in programs(op, (8, 64, 14, 14), target)] == [kernel]


@pytest.mark.parametrize(("value", "kernel"), [(1e30, "tensor_core"), (np.inf, "tiled"), (np.nan, "tiled")])
def test_tensor_cores_get_only_finite_weights(value, kernel):
    weight = np.ones((64, 64, 3, 3), np.float32)
    weight[1, 2, 0, 1] = value
    model = clserve.load(parse("(float[N,64,H,W] x) => (float[] y) {y = Conv(x, w)}", w=weight))
    assert [program.kernel_name for program in programs(model, (8, 64, 14, 14), NVIDIA)] == [kernel]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("target", [CPU, GPU, NVIDIA])
def test_no_size_is_compiled_in(target, layout):
    op = ops.Sequential(
        ops.Pad(pads=3, mode="reflect"),
        ops.Conv(weight=np.ones((64, 3, 7, 7)), stride=2),
        ops.MaxPool(kernel_size=3, stride=2, padding="same"),
        ops.Deconv(weight=np.ones((64, 8, 2, 2)), stride=2),
    )
    shapes = itertools.product((1, 7, 128), [3], (17, 224), (30, 225))
    assert len({tuple(programs(op, shape, target, layout)) for shape in shapes}) == 1


def test_every_primitive_has_a_lowering():
    assert {*LOWERINGS, Quantize, Dequantize} == set(Primitive.__subclasses__())  # a pass spells out those two


@pytest.mark.parametrize(("target", "expected"), [(CPU, False), (GPU, False), (NVIDIA, True)])
def test_launches_say_whether_they_are_vendor_specific(target, expected):
    graph = graph_of(ops.Conv(weight=np.ones((64, 64, 1, 1))), Spec((8, 64, 14, 14), FLOAT32))
    assert [launch.is_vendor_specific for launch in compile_graph(graph, "NHWC", target).launches] == [expected]


def test_a_new_shape_is_traced_once(monkeypatch):
    model, traces, trace = clserve.load(parse("(float[N,4] x) => (float[] y) {y = Relu(x)}")), [], Network.trace
    monkeypatch.setattr(Network, "trace", lambda *arguments: traces.append(1) or trace(*arguments))
    for rows in (3, 5, 3):
        session().run(model, np.ones((rows, 4), np.float32))
    assert len(traces) == 2


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_division_by_multiplying_is_exact(n, size):
    _, multiplier, shift = divisor(size)
    high = (n * multiplier >> 32) + n
    assert max(multiplier, high) < 2**32
    assert high >> shift == n // size


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=12))
def test_tensors_that_are_alive_together_never_share_a_buffer(uses):
    tensors = [Memory(elements, 4) for elements in (5, 1, 9, 9, 2, 7, 3, 8, 1, 4)]
    scratch = share_scratch([Launch(None, (1,), 1, tuple(tensors[i] for i in used)) for used in uses], set())
    assert len(scratch.slots) == len(set(itertools.chain(*uses)))
    assert all(tensor.nbytes <= scratch.sizes[slot] for tensor, slot in scratch.slots.items())
    for now in range(len(uses)):
        alive = set(itertools.chain(*uses[: now + 1])) & set(itertools.chain(*uses[now:]))
        assert len({scratch.slots[tensors[i]] for i in alive}) == len(alive)


@pytest.mark.parametrize(("last", "stored"), [("Mul(d, d)", "float"), ("Exp(d)", "float"), ("Relu(d)", "ushort")])
def test_a_result_that_may_overflow_float16_is_not_stored_so(last, stored):
    body = f"c = Conv(x, w) d = Sub(c, g) e = {last} y = GlobalAveragePool(e)"
    model = clserve.load(parse(f"(float[N,64,H,W] x) => (float[] y) {{{body}}}", w=(64, 64, 1, 1), g=(8, 64, 1, 1)))
    found = programs(model, (8, 64, 14, 14), replace(NVIDIA, precision="fp16"))
    assert [dict(each.defines)["OUT_TYPE"] for each in found if each.kernel_name == "tensor_core"] == [stored]
