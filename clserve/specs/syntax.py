"""Parses and renders a spec as JSON or YAML, according to its extension."""

import json
from pathlib import Path
from typing import Any

from clserve.errors import SpecError
from clserve.specs.problems import MAX_DEPTH, TOO_DEEP, Entries, refuse_lfs_pointer, syntax_error
from clserve.specs.yaml_syntax import format_yaml, parse_yaml

SPEC_SUFFIXES = (".json", ".yaml", ".yml")


def parse_file(path: Path) -> object:
    try:
        return parse(path.read_bytes(), path.suffix)
    except OSError as error:
        raise SpecError(f"cannot be read: {error.strerror}") from error


def parse(content: bytes, suffix: str) -> object:
    refuse_lfs_pointer(content)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise SpecError(f"byte {error.start} is not {error.encoding.upper()} text. Save the file as UTF-8") from None
    if not text.strip():
        raise SpecError("the file is empty")
    return _parse_json(text) if suffix.lower() == ".json" else parse_yaml(text)


def render(document: dict[str, Any], suffix: str) -> bytes:
    try:
        return (format_json if suffix.lower() == ".json" else format_yaml)(document).encode()
    except ValueError as error:  # such as an integer of thousands of digits
        raise SpecError(f"cannot be written as text: {error}") from error


def _parse_json(text: str) -> object:
    try:
        document = json.loads(text, object_pairs_hook=Entries)
    except RecursionError:
        raise SpecError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise syntax_error(text, error.lineno - 1, error.colno - 1, f"not valid JSON: {error.msg}") from None
    except ValueError:
        raise SpecError("a number has too many digits") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        level = [child for value in level for child in _children(value)]
    if level:
        raise SpecError(TOO_DEEP)
    return document


def format_json(document: object) -> str:
    return _format(document, "") + "\n"


def _children(value: object) -> list[object]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _format(value: object, indent: str) -> str:
    """As `json.dumps` with an indent, but a list of numbers stays on one line."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {_format(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _format(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
