"""Converts the values of an Arrow column to encoded images, arrays, text or plain Python values."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import types

from clserve.errors import InputError

MIXED = pa.sparse_union([])  # the type of a JSON column whose values have no common one
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_CONVERSION_ERRORS = (ValueError, OverflowError)  # such as for text that is not UTF-8, or a date past the year 9999


def content_of(dtype: pa.DataType) -> Literal["images", "arrays", "strings"] | None:
    """What a column of this type can hold for a model."""
    if isinstance(dtype, pa.BaseExtensionType):
        return content_of(dtype.storage_type)
    if (dtype.value_type if types.is_dictionary(dtype) else dtype) in _STRINGS:
        return "strings"
    if types.is_struct(dtype):
        if dtype.get_field_index("bytes") >= 0:  # an image of Hugging Face's datasets
            return "images" if dtype.field("bytes").type in (*_BYTES, pa.null()) else None
        return content_of(dtype.field("data").type) if {"data", "shape"} <= {field.name for field in dtype} else None
    if _is_list(dtype):
        return "arrays" if content_of(dtype.value_type) == "arrays" and not types.is_struct(dtype.value_type) else None
    if dtype in _BYTES:
        return "images"
    return "arrays" if types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype) else None


def model_values(column: pa.Array, field: pa.Field) -> Iterator[bytes | np.ndarray | str | Exception]:
    """A model's input for each row, or the reason that it has none. An image may be given by its path."""
    if content_of(field.type) != "strings":
        return _each(_value_of, column, field)
    empty = InputError(f"the column {field.name!r} is empty")
    return (empty if not text or (isinstance(text, str) and text.isspace()) else text for text in _list(column, field))


def hook_values(column: pa.Array, field: pa.Field) -> Iterable[Any]:
    """Lists of numbers become arrays where they can."""
    is_arrays = content_of(field.type) == "arrays" and not types.is_primitive(field.type)
    return _each(_array_or_list, column, field) if is_arrays else _list(column, field)


def comparable_values(column: pa.Array, field: pa.Field) -> Iterable[Any]:
    """For checksums. Python's form of a time depends on which packages are installed, so its bytes are taken."""
    if types.is_temporal(column.type):
        return _list(column.view(pa.binary(column.type.byte_width)), field)
    return hook_values(column, field)


def _each(convert: Callable[[pa.Array, pa.Field], Any], column: pa.Array, field: pa.Field) -> Iterator[Any]:
    for row in range(len(column)):
        try:
            yield convert(column.slice(row, 1), field)
        except InputError as error:
            yield error
        except _CONVERSION_ERRORS as error:
            yield InputError(f"the column {field.name!r} cannot be read: {error}")


def _list(column: pa.Array, field: pa.Field) -> Iterable[Any]:
    try:
        return list(column.to_pylist())
    except _CONVERSION_ERRORS:
        return _each(lambda row, _: row[0].as_py(), column, field)


def _array_or_list(row: pa.Array, field: pa.Field) -> Any:
    try:
        return np.array(_value_of(row, field))  # a copy, which the hook may write to
    except InputError:
        if getattr(field.type, "permutation", None):
            raise
        return row[0].as_py()


def _value_of(row: pa.Array, field: pa.Field) -> bytes | np.ndarray | str:
    """The only value of `row`, a one-row slice of the column `field`."""
    if row.null_count:
        raise InputError(f"the column {field.name!r} is empty")
    shape, order = _declared_shape(field), getattr(field.type, "permutation", None)
    if order and list(np.argsort(order)) != list(order):  # PyArrow writes the inverse of what the standard reads
        raise InputError(f"the tensors in {field.name!r} have permuted axes. Save numpy.ascontiguousarray(array)")
    row = row.storage if isinstance(row, pa.ExtensionArray) else row
    if types.is_struct(row.type):
        if row.type.get_field_index("bytes") >= 0:
            if not row.field("bytes").null_count:
                return _value_of(row.field("bytes"), field)
            if not isinstance(path := row[0].as_py().get("path"), str):
                raise InputError(f"the image in {field.name!r} has no bytes and no path")
            return path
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
