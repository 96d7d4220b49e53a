"""Reports the mistakes in a spec: wrong keys, their location, short values and suggestions."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from clserve.errors import SpecError
from clserve.ops.limits import MAX_NESTING, MAX_RANK

_MAX_LISTED = 20

# Each Sequential is a mapping and a list, and the innermost layer may hold an inline array.
MAX_DEPTH = 2 * MAX_NESTING + MAX_RANK
TOO_DEEP = f"it is nested too deeply; the limit is {MAX_NESTING} Sequentials inside each other"


class Entries(dict[str, Any]):
    """A parsed mapping. It remembers repeated keys, so that the error can be raised later, with the layer's name."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self.repeated: list[str] = []
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self.setdefault(key, value)

    def check_keys(self, known: Collection[str], required: Collection[str] = ()) -> None:
        if self.repeated:
            raise SpecError(f"the key {self.repeated[0]!r} appears twice. Keep one")
        for key in self:
            if key not in known:
                raise SpecError(f"unknown key {key!r}. {suggestion(key, known)}")
        for key in required:
            if key not in self:
                raise SpecError(f"the key {key!r} is missing")


@contextmanager
def at(location: object) -> Iterator[None]:
    """Puts the file, layer or field in front of an error that is raised inside."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{location}: {error}") from error.__cause__


def layer_location(position: tuple[int, ...], op: object, name: object) -> str:
    """Such as `layer 2.0 (Conv 'conv1')`. The outermost op has no position."""
    title = f"{op if isinstance(op, str) else ''} {repr(name) if isinstance(name, str) else ''}".strip()
    if not position:
        return title or "the top level"
    return f"layer {'.'.join(map(str, position))}" + (f" ({title})" if title else "")


def brief(value: object) -> str:
    return "nothing" if value is None else reprlib.repr(dict(value) if isinstance(value, dict) else value)


def suggestion(given: str, known: Collection[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(given.lower(), by_lower_case)
    # Checkpoints often put a prefix, such as "module.", on every name.
    prefixed = [name for name in known if name.endswith(f".{given}")]
    if names := list(dict.fromkeys([*prefixed, *(by_lower_case[name] for name in near)]))[:3]:
        return f"Did you mean {' or '.join(map(repr, names))}?"
    more = f" and {len(known) - _MAX_LISTED} more" if len(known) > _MAX_LISTED else ""
    return f"Choose from: {', '.join(list(known)[:_MAX_LISTED])}{more}" if known else "There are none"


def syntax_error(text: str, line: int, column: int, problem: str) -> SpecError:
    """Quotes the text around the error, which makes a tab or a no-break space visible. Positions count from 0."""
    source = "".join(text.split("\n")[line : line + 1]).rstrip("\r")
    spot = source[max(column - 20, 0) : column + 20]
    return SpecError(f"line {line + 1}, column {column + 1}: {problem}" + (f", near {spot!r}" if spot else ""))


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SpecError("this is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`")
