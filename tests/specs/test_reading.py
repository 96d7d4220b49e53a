import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clserve
from clserve import ops
from clserve.specs.schema import OPS

W = "weight: [[[[1]]]]"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.JSON", "a.Yaml"])
def test_files_from_windows(load_text, encoding, name):
    text = '{"version": 1,\r\n "op": "Pad", "name": "größe",\r\n "pads": 1, "value": 1e-5}\r\n'
    assert load_text(text.encode(encoding), name) == ops.Pad(name="größe", pads=1, value=1e-5)


@pytest.mark.parametrize(
    ("text", "value"), [("1e-5", 1e-5), ("1E3", 1000), ("-.5", -0.5), ("010", 10), ("1_000", 1000), ("-.INF", -1e999)]
)
def test_yaml_numbers(load_text, text, value):
    assert load_text(f"version: 1\nop: Pad\npads: 1\nvalue: {text}").value == value


@pytest.mark.parametrize("name", ["no", "1.10", "2001-01-01"])
def test_a_name_needs_no_quotes(load_text, name):
    assert load_text(f"version: 1\nop: GlobalAvgPool\nname: {name}").name == name


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (f"{{op: Conv, name: c, {W}, stride: 0}}", "(Conv 'c'): stride[0]: input should be greater than or equal to 1"),
        (f"{{op: Conv, {W}, strides: 2}}", "unknown key 'strides'. Did you mean 'stride'"),
        (f"{{op: Conv, {W}, stride: 1, stride: 2}}", "the key 'stride' appears twice"),
        (f"{{op: Conv, {W}, activation: {{kind: clip, maks: 1}}}}", "activation: unknown key 'maks'"),
        (f"{{op: Conv, {W}, activation: rellu}}", "activation: kind: input should be 'relu'"),
        (f"{{op: Conv, {W}, bias: [1, 2]}}", "bias must have shape (1,)"),
        (f"{{op: Conv, {W}, bias: [yes]}}", "bias: expected numbers"),
        (f"{{op: Conv, {W}, quantization: {{input: 1}}}}", "quantization: input: expected [scale, zero_point]"),
        ("{op: Conv, weight: {dtype: int8, values: [[[[200]]]]}}", "weight: `values` must be"),
        ("{op: Conv, weight: w}", "weight: 'w' names a tensor, but no file"),
        ("{op: Conv}", "weight: missing"),
        ("{op: Conv, weights: w}", "Did you mean 'weight'"),
        ("{op: maxpool2d}", "op: unknown op 'maxpool2d'. Did you mean 'MaxPool'"),
        ("{type: Conv}", "expected `op`"),
        ("{layers: []}", "layers: expected a list of one or more"),
        ("GlobalAvgPool", "expected a mapping"),
    ],
)
def test_an_error_gives_the_file_the_layer_and_the_field(load_text, tmp_path, layer, message):
    with pytest.raises(clserve.SpecError) as caught:
        load_text(f"version: 1\nlayers:\n- op: GlobalAvgPool\n- layers: [{layer}]")
    assert str(caught.value).startswith(f"{tmp_path / 'net.yaml'}: layer 1.0")
    assert message in str(caught.value)
    assert isinstance(caught.value, ValueError)


def alias_bomb(first, template, levels):
    lines = [f"- &a{n + 1} " + template.format(", ".join([f"*a{n}"] * 10)) for n in range(levels)]
    return "\n".join(["version: 1", "layers:", f"- &a0 {first}", *lines])


def nested(depth):
    return '{"version": 1, "layers": [' + '{"layers": [' * (depth - 1) + '{"op": "GlobalAvgPool"}' + "]}" * depth


REFUSALS = [
    ("a.yaml", "version: 2\nfuture: 1", "Upgrade clserve"),
    ("a.yaml", "version: true", "version: expected the number 1"),
    ("a.yaml", "op: Pad", "'version' is missing"),
    ("a.yaml", " \n", "empty"),
    ("a.yaml", "- op: Pad", "expected a mapping"),
    ("a.yaml", "version: 1\n\top: Pad", r"line 2.*near '\\top: Pad'"),
    ("a.yaml", "version: 1\nop: Normalize\nmean: 0\nstd: .inf", r"std\[0\]: .* finite number, got inf$"),
    ("a.yaml", "version: 1\n---\nversion: 1", "2 YAML documents"),
    ("a.yaml", "version: !!python/object/apply:os.getcwd []", "tag .* is not allowed"),
    ("a.yaml", "name: größe".encode("cp1252"), "UTF-8"),
    ("a.yaml", "version: 1\nlayers: &a [*a]", "must come after"),
    ("a.yaml", "version: 1\nweights: m.pt\nop: Conv\nweight: w", "PyTorch checkpoint"),
    ("a.yaml", alias_bomb("1", "[{}]", 12), "aliases expand past the limit"),
    ("a.yaml", alias_bomb("{op: Pad}", "{{<<: [{}]}}", 12), "aliases expand past the limit"),
    ("a.yaml", alias_bomb("{op: Conv, weight: absent}", "{{layers: [{}]}}", 4), "11111 layers; the limit is 10000"),
    ("a.yaml", "- &a0 1\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(999)), "nested too deeply"),
    *((name, nested(depth), "the limit is 32") for name in ("a.json", "a.yaml") for depth in (33, 100, 50_000)),
    *((name, "1" * 5000, "too many digits") for name in ("a.json", "a.yaml")),
    ("a.json", '{"version": 1, "op": "Pad", "pads": 1, "pads": 2}', "'pads' appears twice"),
    ("a.json", '{"version": 1,\n"op": "Pa', "line 2"),
    ("a.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.ONNX", "", "is empty"),
    ("a.safetensors", "", "no layers"),
    ("a.txt", "op: Pad", r"ends in \.json"),
]


@pytest.mark.parametrize(("name", "text", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_file_that_is_refused(load_text, name, text, message):
    with pytest.raises(clserve.SpecError, match=f"{name}: .*{message}"):
        load_text(text, name)


def test_wrong_arguments(tmp_path):
    with pytest.raises(clserve.SpecError, match=r"absent\.yaml: cannot be read"):
        clserve.load(tmp_path / "absent.yaml")
    with pytest.raises(clserve.InputError, match="path"):
        clserve.load({"op": "Pad"})
    with pytest.raises(clserve.InputError, match="layout"):
        clserve.load("a.yaml", layout="HWC")


VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 0.5, 10**400, "", "inf", "relu", "int8", "a\0.npz", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["file", "tensor", "dtype", "values", "real", "imag", "kind", "min"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(
    layer=st.sampled_from(
        [
            {"op": "Conv", "weight": [[[[1]]]]},
            {"op": "ConvBN", "weight": [[[[1]]]], "mean": 0, "var": 1},
            {"op": "Pad", "pads": 1},
            {"op": "AvgPool", "kernel_size": 2},
            {"op": "Normalize", "mean": 0, "std": 1},
            {"op": "Sequential", "layers": [{"op": "GlobalAvgPool"}]},
        ]
    ),
    value=VALUES,
)
def test_any_value_gives_an_op_or_a_spec_error(load_text, layer, value):
    for field in ["op", "weights", *OPS[layer["op"]].model_fields]:
        try:
            result = load_text(json.dumps({"version": 1, **layer, field: value}), "a.json")
        except clserve.SpecError as error:
            result = error
        assert isinstance(result, ops.Op) or "a.json: " in str(result)
