import json
import math
import struct

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import clserve
from clserve import ops
from tests.specs.samples import SCHEMA, conv, ramp, version_1_network


def round_trip(op, path):
    clserve.save(op, path)
    return clserve.load(path)


def read_with_standard_parser(path):
    text = path.read_text("utf-8")
    return json.loads(text, parse_constant=pytest.fail) if path.suffix == ".json" else yaml.safe_load(text)


def test_every_op_and_argument(path):
    op = version_1_network()
    assert round_trip(op, path) == op
    SCHEMA.validate(read_with_standard_parser(path))


def test_each_op_alone(path):
    for op in version_1_network().layers:
        assert round_trip(op, path) == op


def test_pad_values_keep_their_bits(path):
    reals = [math.inf, -math.inf, math.nan, -math.nan, -0.0, 1e-5, 5e-324, 1e300, 2.0**53]
    op = ops.Sequential(*(ops.Pad(pads=1, value=value) for value in [*reals, 2**53 + 1, -(10**400), 1j, 2 + 0j]))
    loaded = round_trip(op, path)
    assert loaded == op
    assert [struct.pack("d", pad.value) for pad in loaded.layers[: len(reals)]] == [struct.pack("d", x) for x in reals]
    SCHEMA.validate(read_with_standard_parser(path))


def test_names_that_look_like_something_else(path):
    names = "no On NULL ~ y 1 1.10 1e5 0x1F 0o7 1:30 .inf nan 2001-01-01 << = *a &a !a # a:b é 层 طبقة 🙂 ²".split()  # noqa: SIM905
    names += [" a ", "a: b", "a\nb", "\r", "\t", "\x00", "\x85", "\u2028", "\ufeff", "\uffff", "'\"\\", "word " * 500]
    op = ops.Sequential(*(ops.GlobalAvgPool(name=name) for name in names))
    assert round_trip(op, path) == op
    assert [layer["name"] for layer in read_with_standard_parser(path)["layers"]] == names


@settings(max_examples=40)
@given(name=st.text(min_size=1), value=st.floats() | st.integers() | st.complex_numbers())
def test_any_name_and_value(path, name, value):
    op = ops.Pad(pads=1, name=name, value=value)
    assert round_trip(op, path) == op


def test_a_default_stride_still_follows_the_kernel(path):
    loaded = round_trip(ops.Sequential(ops.MaxPool(kernel_size=2), ops.MaxPool(kernel_size=2, stride=2)), path)
    assert [pool.model_copy(update={"kernel_size": 3}).stride for pool in loaded.layers] == [(3, 3), (2, 2)]


def test_equal_arrays_are_stored_once(path):
    others = [ops.Conv(weight=ramp(1, 2, 1, 1)), ops.Conv(weight=np.asfortranarray(ramp(2, 2, 1, 2) + np.float64(0.1)))]
    op = ops.Sequential(conv(), conv(), *others)
    assert round_trip(op, path) == op
    [weights] = path.parent.glob("*.safetensors")
    assert sorted(load_file(weights)) == ["layers.0.weight", "layers.2.weight", "layers.3.weight"]


def test_the_deepest_nesting(path):
    op = version_1_network().layers[6]
    for _ in range(32):
        op = ops.Sequential(op)
    assert round_trip(op, path) == op


def test_a_saved_spec_is_short(tmp_path):
    clserve.save(ops.Sequential(ops.Pad(pads=3), ops.MaxPool(kernel_size=(2, 3), padding=1)), tmp_path / "a.YML")
    assert [path.name for path in tmp_path.iterdir()] == ["a.YML"]
    assert (tmp_path / "a.YML").read_text() == (
        "version: 1\nop: Sequential\nlayers:\n"
        "  - op: Pad\n    pads: 3\n"
        "  - op: MaxPool\n    kernel_size: [2, 3]\n    padding: 1\n"
    )
