"""Finds the columns that a job's options name."""

from collections.abc import Sequence
from typing import Any

from clserve.errors import InputError

IMAGE_SIZE = ("width", "height")  # can be kept without being columns of the source


def matching(name: str, columns: Sequence[str]) -> list[str]:
    """The columns of that name, or else those that differ from it only in letter case or surrounding spaces."""
    folded = name.strip().casefold()
    return [each for each in columns if each == name] or [each for each in columns if each.strip().casefold() == folded]


class AnyCaseDict(dict[str, Any]):
    """A row for a hook, in which a name is looked up as an option's is."""

    def __missing__(self, name: str) -> Any:
        if isinstance(name, str) and len(found := matching(name, list(self))) == 1:
            return self[found[0]]
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def find_column(name: str, columns: Sequence[str], owner: object) -> str:
    """The column's name as its `owner` spells it."""
    found = matching(name, columns)
    if len(found) > 1:
        raise InputError(f"{owner} has {len(found)} columns that {name!r} could mean: {found}. Rename one")
    if not found:
        from clserve.specs.problems import suggestion  # too heavy for a read task

        raise InputError(f"{owner} has no column {name!r}. {suggestion(name, columns)}")
    return found[0]


def kept_columns(names: Sequence[str] | None, columns: Sequence[str], owner: object) -> list[str]:
    """Those of `--keep-columns` that the source has to give, as the option spells them."""
    kept = [name for name in dict.fromkeys(names or ()) if name not in IMAGE_SIZE or matching(name, columns)]
    if kept and not columns:
        raise InputError(f"{owner} has no column {kept[0]!r}. Of an image file, 'width' and 'height' can be kept")
    for name in kept:
        find_column(name, columns, owner)
    return kept
