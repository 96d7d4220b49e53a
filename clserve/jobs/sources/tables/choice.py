"""Chooses the columns that a job reads from a table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.sources.columns import find_column, matching
from clserve.jobs.sources.tables.row_groups import Table
from clserve.jobs.sources.tables.values import MIXED, content_of

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

_TEXT_COLUMN = "text"
_PATH_COLUMNS = ("image", "image_path", "path", "file_name", "filename", "file")


def field_of(table: Table, column: str) -> pa.Field:
    field = table.schema.field(find_column(column, table.schema.names, table.file.path))
    if field.type == MIXED:
        raise InputError(
            f"the column {column!r} of {table.file.path} mixes types, such as text and numbers, or has integers "
            "beyond int64. Write them all as strings, or name other columns with --input-column"
        )
    return field


def choose_fields(table: Table, spec: "JobSpec", inputs: Sequence[str]) -> dict[str, str]:
    """The column for each of a record's fields."""
    if spec.preprocess:
        return {name: name for name in spec.input_column or table.schema.names if name or spec.input_column}
    given = spec.input_column or _default_columns(table, spec, inputs)
    if spec.tokenizer and given and any(content_of(field_of(table, name).type) == "strings" for name in given):
        if len(given) > 2:
            raise InputError(f"--input-column takes one column of text, or two for a pair. Got {list(given)}")
        return dict(zip(("data", "pair"), given, strict=False))
    if len(given) != len(inputs):
        for name in given:
            field_of(table, name)
        one = len(inputs) == 1 or spec.tokenizer
        wanted = "the column" if one else f"a column for each of {list(inputs)}, by name or in that order,"
        advice = "" if one or "input_ids" not in inputs else " For text, give --tokenizer."
        raise InputError(
            f"name {wanted} to run the model on with --input-column.{advice} {table.file.path} has {table.schema.names}"
        )
    return {"data": given[0]} if len(inputs) == 1 else _paired(inputs, given)


def array_columns(schema: pa.Schema, id_column: str | None, inputs: Sequence[str]) -> Sequence[str]:
    """The columns that are named as the model's inputs, or else those of arrays or images for its only one."""
    if set(inputs) <= set(schema.names):
        return inputs
    usable = [field for field in schema if field.name != id_column and content_of(field.type) in ("images", "arrays")]
    return [field.name for field in usable if not pa.types.is_primitive(field.type) and len(inputs) == 1]


def _default_columns(table: Table, spec: "JobSpec", inputs: Sequence[str]) -> Sequence[str]:
    names = table.schema.names
    arrays = array_columns(table.schema, spec.id_column, inputs)
    if arrays is inputs or (len(arrays) == 1 and not spec.tokenizer):
        return arrays
    if all(name and matching(name, names) for name in inputs):
        return inputs
    # A column of text may have a stray number, and another column must not be taken in its place.
    strings = [field.name for field in table.schema if content_of(field.type) == "strings" or field.type == MIXED]
    if spec.tokenizer and matching(_TEXT_COLUMN, names):
        if content_of(dtype := field_of(table, _TEXT_COLUMN).type) != "strings":
            raise InputError(
                f"the column {_TEXT_COLUMN!r} of {table.file.path} is {dtype}, and not strings. "
                "Name another with --input-column, or make text of it with --preprocess"
            )
        return [_TEXT_COLUMN]
    if len(inputs) > 1 and not spec.tokenizer:
        return []
    if not spec.tokenizer and (usual := [name for name in _PATH_COLUMNS if matching(name, strings)]):
        return usual if len(usual) == 1 and not arrays else []
    others = [name for name in strings if name not in matching(spec.id_column or "", names)] or strings
    # In a CSV without a header, the name would be the first row.
    return others if len(others) == 1 and others[0].isidentifier() and (spec.tokenizer or not arrays) else []


def _paired(inputs: Sequence[str], given: Sequence[str]) -> dict[str, str]:
    # A column that is named as an input goes to that one. The other columns go to the other inputs, in order.
    others = [column for name, column in zip(inputs, given, strict=True) if column != name]
    for name, column in zip(inputs, given, strict=True):
        if name != column and name in others:
            others.remove(name)
    return {name: name if name in given else others.pop(0) for name in inputs}


def content(tables: Sequence[Table], columns: Sequence[str], spec: "JobSpec") -> Literal["images", "arrays", "text"]:
    """What the columns hold, which must be the same in every file."""
    contents = set[str]()
    for table in tables:
        for column in columns:
            if (found := content_of(dtype := field_of(table, column).type)) is None:
                expected = "Expected encoded images, their paths, numbers or text. For others, give --preprocess"
                raise InputError(f"the column {column!r} of {table.file.path} is {dtype}. {expected}")
            if found == "strings" and len(columns) > 1 and not spec.tokenizer:
                raise InputError(
                    f"the column {column!r} of {table.file.path} is strings. For text, give --tokenizer. "
                    "To make numbers of it, give --preprocess"
                )
            contents.add(found if found != "strings" else "text" if spec.tokenizer else "images")
    if "images" in contents and (len(contents) > 1 or len(columns) > 1):
        raise InputError(f"encoded images can be a model's only input, in every file. Got {list(columns)}")
    if len(contents) > 1:
        raise InputError(f"the columns {list(columns)} must be all text or all numbers, in every file")
    return "images" if "images" in contents else "text" if "text" in contents else "arrays"


def kept_schema(tables: Sequence[Table], columns: Sequence[str]) -> pa.Schema | None:
    """Where the files' types differ, one that holds them all."""
    fields = []
    for name in columns:
        schemas = [pa.schema([field_of(table, name).with_name(name).with_nullable(True)]) for table in tables]
        try:
            fields += pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException:
            found = " and ".join(dict.fromkeys(str(schema.types[0]) for schema in schemas))
            raise InputError(f"the column {name!r} cannot be kept, since it is {found} in different files") from None
        if "struct<>" in str(fields[-1].type):
            raise InputError(f"the column {name!r} cannot be kept, since Parquet cannot hold an object without keys")
    return pa.schema(fields) if fields else None
