"""Parses and renders a spec as JSON or YAML, according to its extension."""

import json
from typing import Any

from clserve.errors import SpecError
from clserve.specs.json_syntax import format_json, parse_json
from clserve.specs.problems import refuse_lfs_pointer
from clserve.specs.yaml_syntax import format_yaml, parse_yaml

SPEC_SUFFIXES = (".json", ".yaml", ".yml")


def parse(content: bytes, suffix: str) -> object:
    refuse_lfs_pointer(content)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise SpecError(f"byte {error.start} is not {error.encoding.upper()} text. Save the file as UTF-8") from None
    if not text.strip():
        raise SpecError("the file is empty")
    return parse_json(text) if suffix.lower() == ".json" else parse_yaml(text)


def render(document: dict[str, Any], suffix: str) -> bytes:
    try:
        return (format_json if suffix.lower() == ".json" else format_yaml)(document).encode()
    except ValueError as error:  # such as an integer of thousands of digits
        raise SpecError(f"cannot be written as text: {error}") from error
