"""Calls a postprocessor for each row, and makes Arrow columns of what it returns."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.storage import reason
from clserve.jobs.storage.arrow import nested, numbers
from clserve.jobs.transforms.columns import stored_dtype
from clserve.jobs.transforms.interface import Postprocessor
from clserve.specs.problems import brief

_Values = dict[str, pa.Array]  # one row, as an array of one element for each column


class PostprocessedRows(NamedTuple):
    columns: pa.RecordBatch | None  # of the rows that did not fail, if there are any
    failures: dict[int, str]


def postprocess(
    function: Postprocessor,
    rows: Iterable[tuple[dict[str, np.ndarray], dict[str, Any]]],
    taken: Iterable[str],
    schema: pa.Schema | None,
) -> PostprocessedRows:
    """The columns have `schema`, widened if the rows need it. Without one, the commonest types are the start."""
    declared, reserved = getattr(function, "schema", None), frozenset(taken)
    values, failures = dict[int, _Values](), dict[int, str]()
    for position, (outputs, row) in enumerate(rows):
        try:
            values[position] = _values(function(outputs, row), declared, reserved)
        except Exception as error:
            failures[position] = reason(error)
    kinds = {position: tuple((name, array.type) for name, array in row.items()) for position, row in values.items()}
    misfits = {}
    for kind, _ in Counter(kinds.values()).most_common():
        try:
            schema = common_schema(schema, pa.schema(kind))
        except InputError as error:
            misfits[kind] = str(error)
    failures |= {position: misfits[kind] for position, kind in kinds.items() if kind in misfits}
    if schema is None or not (fitting := [row for position, row in values.items() if position not in failures]):
        return PostprocessedRows(None, failures)
    columns = [pa.concat_arrays([widened(row[name], dtype) for row in fitting]) for name, dtype in _fields(schema)]
    return PostprocessedRows(pa.RecordBatch.from_arrays(columns, schema=schema), failures)


def common_schema(schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    """The narrowest one that holds the rows of both, in the first one's order. Raises `InputError` if none does."""
    if schema is None:
        return other
    if set(schema.names) != set(other.names):
        raise InputError(f"--postprocess gave the columns {other.names}, but the output has {schema.names}")
    fields = {}
    for name, dtype in _fields(schema):
        fields[name] = _common_type(dtype, given := other.field(name).type)
        if fields[name] is None:
            raise InputError(f"--postprocess gave {given} for {name!r}, but that column of the output is {dtype}")
    return pa.schema(fields)


def widened(values: Any, dtype: pa.DataType) -> Any:
    """An Arrow array as a type from `common_schema`. As in NumPy, an integer past 2**53 is rounded to a float."""
    return values if values.type == dtype else values.cast(dtype, safe=False)


def _fields(fields: Iterable[pa.Field]) -> list[tuple[str, pa.DataType]]:
    return [(field.name, field.type) for field in fields]


def _common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Arrow's own promotion would also mix text with bytes, and unsigned integers with signed ones of their size."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if all(pa.types.is_integer(each) or pa.types.is_floating(each) for each in (a, b)):
        return pa.from_numpy_dtype(np.promote_types(a.to_pandas_dtype(), b.to_pandas_dtype()))
    if pa.types.is_list(a) and pa.types.is_list(b):
        return None if (item := _common_type(a.value_type, b.value_type)) is None else pa.list_(item)
    if pa.types.is_struct(a) and pa.types.is_struct(b) and a.names == b.names:
        members = {name: _common_type(dtype, b.field(name).type) for name, dtype in _fields(a)}
        return None if None in members.values() else pa.struct(members)
    return None


def _values(returned: object, declared: pa.Schema | None, reserved: frozenset[str]) -> _Values:
    if not (isinstance(returned, Mapping) and returned and all(isinstance(name, str) for name in returned)):
        raise InputError(f"--postprocess must return a dict of columns by name, got {brief(returned)}")
    if clashes := reserved.intersection(returned):
        raise InputError(f"--postprocess gave the column {min(clashes)!r}, which the output has already. Rename it")
    if declared is not None and set(returned) != set(declared.names):
        raise InputError(f"--postprocess gave the columns {list(returned)}, but its schema has {declared.names}")
    values = {}
    for name in returned if declared is None else declared.names:
        try:
            values[name] = _array_of(returned[name], None if declared is None else declared.field(name).type)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"--postprocess gave a value for {name!r} that cannot be stored: {error}") from error
    return values


def _array_of(value: object, dtype: pa.DataType | None) -> pa.Array:
    """It shares no memory with the value, which the function may use again for the next row."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        copy = np.array(value, stored_dtype(value.dtype.newbyteorder("=")), order="C")
        array = nested(numbers(copy), (1, *copy.shape))
        return array if dtype is None else array.cast(dtype)
    if dtype is not None and pa.types.is_nested(dtype):
        return pa.array([_plain(value)], dtype)
    array = pa.array([_plain(value)])
    if "struct<>" in str(array.type):
        raise ValueError("Parquet cannot hold an empty dict")
    return array if dtype is None else array.cast(dtype)  # which refuses to cut a fraction off, unlike `pa.array`


def _plain(value: Any) -> Any:
    """Arrow takes neither tensors, nor arrays of several axes within lists and dicts."""
    if hasattr(value, "detach"):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf":
            return value.tolist()
        value = value.astype(stored_dtype(value.dtype))
        return list(map(_plain, value)) if value.ndim > 1 else value[()]
    if isinstance(value, Mapping):
        return {name: _plain(value[name]) for name in sorted(value)}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
