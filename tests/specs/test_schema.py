import json

import pytest

import clserve
from clserve.specs.schema import json_schema
from clserve.specs.syntax import format_json
from tests.specs.samples import SCHEMA, SCHEMA_TEXT

CONV = {"op": "Conv", "weight": [[[[1]]]]}


def test_the_published_schema_is_current():
    assert format_json(json_schema()) == SCHEMA_TEXT, "write it again, as clserve/specs/schema.py says"
    SCHEMA.check_schema(SCHEMA.schema)


@pytest.mark.parametrize(
    "layer",
    [
        {"$schema": "spec-v1.schema.json", "layers": [{"layers": [CONV]}]},
        {**CONV, "padding": [1, [0, 2]], "bias": None, "activation": None, "name": None},
        {**CONV, "padding": "valid", "activation": {"kind": "clip", "min": None, "max": "inf"}},
        {"op": "Pad", "pads": [[1, -1]], "mode": "circular"},
        {"op": "MaxPool", "kernel_size": [1, 2], "stride": None},
        {"op": "Normalize", "mean": 0, "std": [1, 2]},
    ],
)
def test_schema_and_loader_accept_short_forms(load_text, layer):
    SCHEMA.validate({"version": 1, **layer})
    assert isinstance(load_text(json.dumps({"version": 1, **layer}), "a.json"), clserve.ops.Op)


@pytest.mark.parametrize(
    "layer",
    [
        {},
        {"op": "Convolution"},
        {"op": "Conv"},
        {**CONV, "version": 2},
        {**CONV, "strides": 1},
        {**CONV, "stride": 0},
        {**CONV, "stride": None},
        {**CONV, "padding": "full"},
        {**CONV, "activation": "swish"},
        {**CONV, "bias": {"tensor": "b"}},
        {"op": "Pad", "pads": [1, 1]},
        {"layers": []},
        {"layers": [{**CONV, "version": 1}]},
    ],
)
def test_schema_and_loader_refuse_the_same_mistakes(load_text, layer):
    assert not SCHEMA.is_valid({"version": 1, **layer})
    with pytest.raises(clserve.SpecError):
        load_text(json.dumps({"version": 1, **layer}), "a.json")
