"""Converts one value of an Arrow column to an encoded image or an array."""

import json
from typing import Literal

import numpy as np
import pyarrow as pa
from pyarrow import types

from clserve.errors import InputError

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def content_of(dtype: pa.DataType) -> Literal["images", "arrays"] | None:
    """What a column of this type can hold for a model."""
    if isinstance(dtype, pa.BaseExtensionType):
        return content_of(dtype.storage_type)
    if types.is_struct(dtype):
        if dtype.get_field_index("bytes") >= 0:  # an image of Hugging Face's datasets
            return "images" if dtype.field("bytes").type in _BYTES else None
        return content_of(dtype.field("data").type) if {"data", "shape"} <= {field.name for field in dtype} else None
    if _is_list(dtype):
        return "arrays" if content_of(dtype.value_type) == "arrays" and not types.is_struct(dtype.value_type) else None
    if dtype in _BYTES:
        return "images"
    return "arrays" if types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype) else None


def value_of(row: pa.Array, field: pa.Field) -> bytes | np.ndarray:
    """The only value of `row`, a one-row slice of the column `field`."""
    if row.null_count:
        raise InputError(f"the column {field.name!r} is empty")
    shape, order = _declared_shape(field), getattr(field.type, "permutation", None)
    if order and list(np.argsort(order)) != list(order):  # PyArrow writes the inverse of what the standard reads
        raise InputError(f"the tensors in {field.name!r} have permuted axes. Save numpy.ascontiguousarray(array)")
    row = row.storage if isinstance(row, pa.ExtensionArray) else row
    if types.is_struct(row.type):
        if row.type.get_field_index("bytes") >= 0:
            if row.field("bytes").null_count:
                raise InputError(f"the image in {field.name!r} has no bytes. For paths, give the files as INPUT")
            return value_of(row.field("bytes"), field)
        shape, row = row.field("shape")[0].as_py(), row.field("data")
    if row.type in _BYTES:
        return bytes(row[0].as_buffer())
    array = _array(row, field.name)
    return array if shape is None else array.reshape(shape).transpose(order or range(len(shape)))


def _is_list(dtype: pa.DataType) -> bool:
    return bool(types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype))


def _declared_shape(field: pa.Field) -> list[int] | None:
    """Arrow's tensors, and those of Ray Data, are flat lists with their shape in the column's type."""
    if (shape := getattr(field.type, "shape", None)) is not None:
        return list(shape)
    metadata = field.metadata or {}
    if not metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        return None
    try:
        return list(json.loads(metadata[b"ARROW:extension:metadata"]))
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
