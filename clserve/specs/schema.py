"""The spec format: the names that the reader and the writer share, and the published JSON Schema.

Regenerate the schema with `python -m clserve.specs.schema > clserve/specs/spec-v1.schema.json`. Its ops and fields
come from the pydantic models. Each field's accepted forms are listed here, since pydantic knows only the canonical one.
"""

import inspect
from typing import Any, get_args

from clserve import ops
from clserve.ops.activation import Kind
from clserve.ops.frozen import Frozen
from clserve.ops.limits import MAX_LAYERS, MAX_PAD, MAX_RANK, MAX_WINDOW
from clserve.ops.pad import MODE_ALIASES, Mode
from clserve.specs.syntax import format_json

VERSION = 1

OPS: dict[str, type[ops.Op]] = {
    name: member for name in ops.__all__ if issubclass(member := getattr(ops, name), ops.Op) and member is not ops.Op
}
NESTED_MODELS: dict[str, type[Frozen]] = {"activation": ops.Activation, "quantization": ops.Quantization}

HEADER_KEYS = ("$schema", "version", "weights")
ARRAY_FIELDS = ("weight", "bias", "gamma", "beta", "mean", "var", "std")
PAIR_FIELDS = ("kernel_size", "stride", "padding", "dilation", "output_padding")
UNBOUNDED_FIELDS = ("value", "min", "max")

# Standard JSON has no non-finite numbers, so they are written as strings.
NON_FINITE = ("inf", "-inf", "nan", "-nan")
INLINE_DTYPES = ("int8", "uint8", "int32")

Schema = dict[str, Any]

_NUMBER, _STRING, _BOOLEAN, _NULL = ({"type": name} for name in ("number", "string", "boolean", "null"))


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*forms: Schema) -> Schema:
    return {"anyOf": list(forms)}


def _integer(low: int, high: int) -> Schema:
    return {"type": "integer", "minimum": low, "maximum": high}


def _list(item: Schema, min_items: int, max_items: int) -> Schema:
    return {"type": "array", "items": item, "minItems": min_items, "maxItems": max_items}


def _one_or_pair(item: Schema) -> Schema:
    return _any_of(item, _list(item, 2, 2))


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_FORMS: dict[str, Schema] = {
    "tensor": _any_of(_STRING, _object(file=_STRING, tensor=_STRING)),
    "numbers": _any_of(_NUMBER, {"type": "array", "items": _ref("numbers")}),
    "array": {
        "description": "A tensor's name in `weights`, a tensor in another file, or inline numbers.",
        **_any_of(_ref("tensor"), _ref("numbers"), _object(dtype={"enum": INLINE_DTYPES}, values=_ref("numbers"))),
    },
    "real": _any_of(_NUMBER, {"enum": NON_FINITE}),
    "steps": _one_or_pair(_integer(1, MAX_WINDOW)),
    "cells": _one_or_pair(_integer(0, MAX_WINDOW)),
    "padding": _any_of(_ref("cells"), _list(_ref("cells"), 2, 2), {"enum": ["same", "valid"]}),
    "scale_and_zero_point": _list(_ref("array"), 2, 2),
}

# By field, or by "Class.field" where one class differs.
_FIELDS: dict[str, Schema] = {
    **dict.fromkeys(ARRAY_FIELDS, _ref("array")),
    **dict.fromkeys(("kernel_size", "stride", "dilation"), _ref("steps")),
    **dict.fromkeys(("ceil_mode", "count_include_pad", "batch_stats", "training_outputs"), _BOOLEAN),
    **dict.fromkeys(("input", "Quantization.weight", "output"), _ref("scale_and_zero_point")),
    **dict.fromkeys(("MaxPool.stride", "AvgPool.stride", "L2Pool.stride"), _any_of(_ref("steps"), _NULL)),
    **dict.fromkeys(("scale", "slope"), _NUMBER),
    **dict.fromkeys(("min", "max"), _ref("real")),
    **dict.fromkeys(("resize", "crop"), _one_or_pair({"type": "integer", "minimum": 1})),
    "interpolation": {"enum": get_args(ops.DecodeImage.model_fields["interpolation"].annotation)},
    "name": {**_STRING, "minLength": 1},
    "layers": _list(_ref("layer"), 1, MAX_LAYERS),
    "padding": _ref("padding"),
    "output_padding": _ref("cells"),
    "groups": {"type": "integer", "minimum": 1},
    "eps": {**_NUMBER, "minimum": 0},
    "zero_point": {"type": "integer"},
    "activation": _any_of({"enum": get_args(Kind)}, _ref("Activation")),
    "kind": {"enum": get_args(Kind)},
    "quantization": _ref("Quantization"),
    "pads": _any_of(_integer(-MAX_PAD, MAX_PAD), _list(_list(_integer(-MAX_PAD, MAX_PAD), 2, 2), 1, MAX_RANK)),
    "mode": {"enum": [*get_args(Mode), *MODE_ALIASES]},
    "value": _any_of(_ref("real"), _object(real=_ref("real"), imag=_ref("real"))),
}

_HEADER: dict[str, Schema] = {
    "$schema": _STRING,
    "version": {"description": "The version of the format.", "const": VERSION},
    "weights": {"description": "A .safetensors or .npz file, relative to the spec.", "type": ["string", "null"]},
}


def _model(model: type[Frozen], *other_keys: str) -> Schema:
    properties: Schema = dict.fromkeys(other_keys, True)
    for name, field in model.model_fields.items():
        form = _FIELDS.get(f"{model.__name__}.{name}") or _FIELDS[name]
        properties[name] = _any_of(form, _NULL) if field.default is None else form
    return {
        "description": " ".join(inspect.cleandoc(model.__doc__ or "").split()),
        "type": "object",
        "properties": properties,
        "required": [name for name, field in model.model_fields.items() if field.is_required()],
        "additionalProperties": False,
    }


def _any_op() -> Schema:
    """Dispatches on `op`, so that an editor reports the errors of that op alone."""
    by_name = [{"if": {"properties": {"op": {"const": name}}, "required": ["op"]}, "then": _ref(name)} for name in OPS]
    unnamed = {"if": {"required": ["op"]}, "else": _ref("Sequential")}
    return {"type": "object", "properties": {"op": {"enum": list(OPS)}}, "allOf": [*by_name, unnamed]}


def json_schema() -> Schema:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"clserve layer spec, version {VERSION}",
        "type": "object",
        "properties": _HEADER,
        "required": ["version"],
        **_ref("op"),
        "$defs": {
            "op": _any_op(),
            "layer": {**_ref("op"), "properties": dict.fromkeys(_HEADER, False)},
            **{name: _model(op, *_HEADER, "op") for name, op in OPS.items()},
            **{part.__name__: _model(part) for part in NESTED_MODELS.values()},
            **_FORMS,
        },
    }


if __name__ == "__main__":
    print(format_json(json_schema()), end="")
