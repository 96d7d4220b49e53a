"""The mapping type that the JSON and YAML parsers both produce."""

from collections.abc import Collection, Iterable
from typing import Any

from clserve.errors import SpecError
from clserve.ops.limits import MAX_NESTING, MAX_RANK
from clserve.specs.problems import suggestion

# Each Sequential is a mapping and a list, and the innermost layer may hold an inline array.
MAX_DEPTH = 2 * MAX_NESTING + MAX_RANK
TOO_DEEP = f"it is nested too deeply; the limit is {MAX_NESTING} Sequentials inside each other"


class Entries(dict[str, Any]):
    """Remembers repeated keys, so that the error can be raised later, with the layer's name."""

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
