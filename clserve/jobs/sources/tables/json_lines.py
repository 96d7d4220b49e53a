"""JSON Lines files. Each column has one type throughout a file, which the scan finds.

Arrow parses most blocks. Python parses those that Arrow refuses or would round: with NaN, a line of over a megabyte,
a column of several types or a very large integer.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa
import pyarrow.json

from clserve.jobs.sources.access import TableFile
from clserve.jobs.sources.columns import find_column, matching
from clserve.jobs.sources.source import FileListing, InputFormat, Source
from clserve.jobs.sources.tables.lines import BadLine, LineGroup, Span, open_scanned, scan, scan_tables
from clserve.jobs.sources.tables.row_groups import RowGroup, Table
from clserve.jobs.sources.tables.values import MIXED
from clserve.jobs.storage import reason
from clserve.jobs.storage.read_ahead import ReadAhead

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

_MAX_BRACKETS = 1000  # a line with more may be nested so deeply that it would overflow Arrow's stack
_LARGE_INTEGER = re.compile(r"[:,\[]\s*+-?\d{16}")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

_Types = dict[str, pa.DataType]


@dataclass(frozen=True)
class _JsonGroup(LineGroup):
    is_for_arrow: bool
    types: tuple[tuple[str, pa.DataType], ...] = ()

    def batches(self, opened: BinaryIO, columns: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
        types = dict(self.types)
        own = [find_column(name, list(types), self.file.path) for name in columns]
        parse = _parse if self.is_for_arrow else _parse_by_python
        table = parse(self.joined_rows(opened, _split), {name: types[name] for name in own})
        yield from table.select(own).rename_columns(columns).to_batches()


def _split(text: str, is_last: bool) -> tuple[list[str], str]:
    *lines, rest = text.replace("\r", "\n").split("\n")
    return [line for line in lines if line and not line.isspace()], rest


def _parse(content: bytes, types: _Types | None = None) -> pa.Table:
    """Only the columns in `types`, if it is given."""
    typed = {} if types is None else {"explicit_schema": pa.schema(types), "unexpected_field_behavior": "ignore"}
    one_block = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    return pyarrow.json.read_json(pa.BufferReader(content), one_block, pyarrow.json.ParseOptions(**typed))


def _parse_by_python(content: bytes, types: _Types) -> pa.Table:
    rows = list(map(json.loads, content.strip().split(b"\n")))

    def column(name: str, dtype: pa.DataType) -> pa.Array:
        values = [row.get(name) for row in rows]
        return pa.array(values if dtype == pa.float64() else _without_nan(values), dtype)

    return pa.table({name: column(name, dtype) for name, dtype in types.items()})


def _without_nan(values: list[Any]) -> list[Any]:
    """pandas has NaN for a missing value of any type."""
    return [None if type(value) is float and math.isnan(value) else value for value in values]


def _open(listing: FileListing, spec: "JobSpec", model_inputs: Sequence[str]) -> Source:
    tables, everywhere = scan_tables(listing, _scan), _Types()
    for table in tables.values():
        _merge(everywhere, zip(table.schema.names, table.schema.types, strict=True))
    return open_scanned(listing, spec, model_inputs, {name: _typed(each, everywhere) for name, each in tables.items()})


def _typed(table: Table, everywhere: _Types) -> Table:
    """A file may have no value at all for a key that the other files have."""
    types = {field.name: everywhere[field.name] if field.type == pa.null() else field.type for field in table.schema}
    types |= {name: dtype for name, dtype in everywhere.items() if name not in types and not matching(name, [*types])}
    shared: dict[str, Any] = {"types": tuple(types.items())}
    return Table(table.file, pa.schema(types), [replace(group, **shared) for group in table.groups])


def _scan(file: TableFile, opened: ReadAhead) -> Table:
    types, by_arrow = _Types(), list[bool]()

    def split_and_infer(text: str, is_last: bool) -> tuple[list[str], str]:
        lines, rest = _split(text, is_last)
        if lines:
            found = _types_by_arrow(lines)
            by_arrow.append(found is not None)
            _merge(types, (_types_by_python(lines, text) if found is None else found).items())
        return lines, rest

    blocks = scan(opened, Span.of_text(opened), split_and_infer)
    groups: list[RowGroup] = [_JsonGroup(file, len(lines), span.size, span, by_arrow.pop()) for span, lines in blocks]
    return Table(file, pa.schema(types), groups)


def _types_by_arrow(lines: list[str]) -> _Types | None:
    if all(map(_is_plain_object, lines)) and not _LARGE_INTEGER.search(text := "\n".join(lines)):
        with contextlib.suppress(pa.ArrowException, ValueError):
            if len(table := _parse(text.encode())) == len(lines):
                return {field.name: _without_times(field.type) for field in table.schema}
    return None


def _is_plain_object(line: str) -> bool:
    return line[0] == "{" and (len(line) <= _MAX_BRACKETS or line.count("[") + line.count("{") <= _MAX_BRACKETS)


def _types_by_python(lines: list[str], text: str) -> _Types:
    """Names the line at fault, and lets a column that the job may never read be of several types."""

    def refusal(line: str, problem: str) -> BadLine:
        return BadLine(problem, f"\n{text}".replace("\r", "\n").index(f"\n{line}\n"))

    columns = dict[str, list[Any]]()
    for line in lines:
        if not line.lstrip().startswith("{"):
            raise refusal(line, "is not a JSON object. JSON Lines has one on each line, with no list around them")
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise refusal(line, f"is not a whole JSON object: {getattr(error, 'msg', reason(error))}") from None
        if _SURROGATE.search(line) and re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False)):
            raise refusal(line, "has half of a surrogate pair, from \\ud800 to \\udfff, which is no character")
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {name: _type_of(_without_nan(values)) for name, values in columns.items()}


def _type_of(values: list[Any]) -> pa.DataType:
    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    with contextlib.suppress(pa.ArrowException, OverflowError, ValueError):
        return pa.string() if kinds == {str} else pa.array(values).type if len(kinds) <= 1 else MIXED
    return MIXED


def _without_times(dtype: pa.DataType) -> pa.DataType:
    """Arrow takes a string that looks like a date for a timestamp."""
    if pa.types.is_list(dtype):
        return pa.list_(_without_times(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct([(field.name, _without_times(field.type)) for field in dtype])
    return pa.string() if pa.types.is_timestamp(dtype) else dtype


def _merge(types: _Types, others: Iterable[tuple[str, pa.DataType]]) -> None:
    for name, dtype in others:
        if types.setdefault(name, dtype) != dtype:
            schemas = [pa.schema({name: each}) for each in (types[name], dtype)]
            try:
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except pa.ArrowException:
                types[name] = MIXED


JSON_LINES = InputFormat("JSON Lines", "a .jsonl file", "JSON Lines files", [".jsonl", ".ndjson"], _open, True)
