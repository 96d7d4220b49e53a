"""Parses and formats the subset of YAML that JSON can express.

Data is built from the parser's events. So no tag ever makes an object, and deep nesting and alias bombs are refused
during parsing. Numbers follow YAML 1.2: PyYAML alone takes `1e-5` for text and `010` for eight.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from clserve.errors import SpecError
from clserve.ops.limits import MAX_LAYERS
from clserve.specs.problems import MAX_DEPTH, TOO_DEEP, Entries, syntax_error

MAX_ALIASED_VALUES = 100 * MAX_LAYERS

_CORE = "tag:yaml.org,2002:"
_SAFE_TAGS = {None, "!", *(_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_TEXT_KEYS = ("name", "weights", "file", "tensor")  # always strings, even `name: 1.10` and `name: no`
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NON_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d][\w.-]*")


def parse_yaml(text: str) -> object:
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    parser = _EventParser(events)
    try:
        documents = [parser.value(next(events), 0) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        assert mark is not None
        problem = f"not valid YAML: {error.problem} {error.context or ''}".rstrip()
        raise syntax_error(text, mark.line, mark.column, problem) from None
    except yaml.YAMLError as error:
        raise SpecError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise SpecError(f"it holds {len(documents)} YAML documents, and a spec is one. Remove the `---` between them")
    return documents[0] if documents else None


class _EventParser:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[object, int, int]] = {}  # the value, its size and its height
        self._written = 0
        self._aliased = 0
        self._deepest = 0

    def value(self, event: Any, depth: int, as_text: bool = False) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag not in _SAFE_TAGS:
            raise _error_at(event, f"the tag {event.tag.replace(_CORE, '!!')} is not allowed. A spec is plain data")
        size_before, deepest_before = self._written + self._aliased, self._deepest
        self._written += 1
        self._deepest = 0
        self._check_depth(event, depth)
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event, as_text)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._written + self._aliased - size_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _check_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _error_at(event, TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _alias(self, event: Any, depth: int) -> object:
        if event.anchor not in self._anchors:
            raise _error_at(event, f"*{event.anchor} must come after the whole of the value marked &{event.anchor}")
        value, size, height = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _error_at(event, f"its aliases expand past the limit of {MAX_ALIASED_VALUES} values")
        self._check_depth(event, depth + height)
        return value

    def _mapping(self, start: Any, depth: int) -> Entries:
        pairs = []
        for key in self._until_end():
            if not isinstance(key, yaml.ScalarEvent):
                raise _error_at(key, "a key must be a word")
            pairs.append((key.value, self.value(next(self._events), depth + 1, key.value in _TEXT_KEYS)))
        entries = Entries(pairs)
        merged = entries.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, Entries):
                raise _error_at(start, "`<<` takes a mapping, or a list of them")
            entries.repeated += source.repeated[:1]
            entries.update({key: value for key, value in source.items() if key not in entries})
        return entries


def _scalar(event: Any, as_text: bool) -> object:
    text: str = event.value
    if event.tag in ("!", _CORE + "str") or (event.style and not event.tag):
        return text
    if text in _NULLS:
        return None
    if as_text:
        return text
    if _INTEGER.fullmatch(text):
        try:
            return int(text)
        except ValueError:
            raise _error_at(event, "a number has too many digits") from None
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text.lower(), text)


def _error_at(event: Any, problem: str) -> SpecError:
    return SpecError(f"line {event.start_mark.line + 1}: {problem}")


def format_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only a word goes without quotes, so that no YAML version takes a name for a number.
        return self.represent_scalar(_CORE + "str", data, style=None if _WORD.fullmatch(data) else '"')

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence(_CORE + "seq", data, flow_style=not isinstance(data[0], dict))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)
