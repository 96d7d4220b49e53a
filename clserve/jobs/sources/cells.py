"""One cell of an Arrow column, as an encoded image or an array."""

import json
from typing import Literal

import numpy as np
import pyarrow as pa
from pyarrow import types

from clserve.errors import InputError

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def content_of(kind: pa.DataType) -> Literal["images", "arrays"] | None:
    """What a column of this type can hold for a model."""
    if isinstance(kind, pa.BaseExtensionType):
        return content_of(kind.storage_type)
    if types.is_struct(kind):
        if kind.get_field_index("bytes") >= 0:  # an image of Hugging Face's datasets
            return "images" if kind.field("bytes").type in _BYTES else None
        return content_of(kind.field("data").type) if {"data", "shape"} <= {field.name for field in kind} else None
    if _is_list(kind):
        return "arrays" if content_of(kind.value_type) == "arrays" and not types.is_struct(kind.value_type) else None
    if kind in _BYTES:
        return "images"
    return "arrays" if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) else None


def cell(one: pa.Array, field: pa.Field) -> bytes | np.ndarray:
    """The only value of `one`, which is a slice of the column `field`."""
    if one.null_count:
        raise InputError(f"the column {field.name!r} is empty")
    shape, order = _declared_shape(field), getattr(field.type, "permutation", None)
    if order and list(np.argsort(order)) != list(order):  # PyArrow writes the inverse of what the standard reads
        raise InputError(f"the tensors in {field.name!r} have permuted axes. Save numpy.ascontiguousarray(array)")
    one = one.storage if isinstance(one, pa.ExtensionArray) else one
    if types.is_struct(one.type):
        if one.type.get_field_index("bytes") >= 0:
            if one.field("bytes").null_count:
                raise InputError(f"the image in {field.name!r} has no bytes. For paths, give the files as INPUT")
            return cell(one.field("bytes"), field)
        shape, one = one.field("shape")[0].as_py(), one.field("data")
    if one.type in _BYTES:
        return bytes(one[0].as_buffer())
    array = _array(one, field.name)
    return array if shape is None else array.reshape(shape).transpose(order or range(len(shape)))


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _declared_shape(field: pa.Field) -> list[int] | None:
    """Arrow's tensors, and those of Ray Data, are flat lists with their shape in the column's type."""
    if (shape := getattr(field.type, "shape", None)) is not None:
        return list(shape)
    notes = field.metadata or {}
    if not notes.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        return None
    try:
        return list(json.loads(notes[b"ARROW:extension:metadata"]))
    except (KeyError, TypeError, ValueError):  # older releases pickled it
        return None


def _array(values: pa.Array, column: str) -> np.ndarray:
    shape: list[int] = []
    while _is_list(values.type):
        if types.is_fixed_size_list(values.type):
            shape.append(values.type.list_size)
        else:
            lengths = np.diff(values.offsets.to_numpy())
            if (lengths != lengths[:1]).any():
                raise InputError(f"the lists in the column {column!r} are ragged")
            shape.append(int(lengths[0]) if len(lengths) else 0)
        values = values.flatten()
        # pandas writes each NaN in a list as a null.
        if values.null_count and not types.is_floating(values.type):
            raise InputError(f"the column {column!r} has missing values")
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
