"""Parses standard JSON, and formats it readably."""

import json

from clserve.errors import SpecError
from clserve.specs.entries import MAX_DEPTH, TOO_DEEP, Entries
from clserve.specs.problems import syntax_error


def parse_json(text: str) -> object:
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
