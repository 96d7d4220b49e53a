"""Finds the files that INPUT stands for: those of a folder, a glob or a list."""

import fnmatch
import itertools
import json
import logging
import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from clserve.errors import InputError
from clserve.jobs.output import MANIFEST
from clserve.jobs.places import LocalPlace, Place, is_uri, locate
from clserve.jobs.places.outages import map_with_retries

logger = logging.getLogger(__name__)

Kind = Literal["image", "npy", "parquet"]

_IMAGES = "bmp gif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp avif"
_KINDS: dict[str, Kind] = {".npy": "npy", ".parquet": "parquet", ".pq": "parquet"}
_KINDS |= {f".{suffix}": "image" for suffix in _IMAGES.split()}
_LISTS = (".txt", ".lst", ".list")
_EXPECTED = "images, .npy files or Parquet files"
_WILDCARD = re.compile(r"[*?[]")
_STAMPS_AT_ONCE = 4096  # on a disk, where a thread's turn for each would take longer than it does


class Listing(NamedTuple):
    kind: Kind
    origin: str
    folder: Place
    stamps: dict[str, int]  # by each file's path from the folder
    alone: bool = False  # INPUT is the name of this one file


def list_files(given: str | tuple[str, ...]) -> Listing:
    if not isinstance(given, str):
        # Such a list has no place of its own. Ids that are spelt from another one are not those of earlier results.
        start = "".join(os.path.commonprefix(given).rpartition("/")[:2])  # noqa: RUF071  (cut at a slash)
        return _listed(given, f"a list of files in {start or 'the working folder'}", [locate(".")])
    place = locate(given)
    match place.kind():
        case "folder":
            return _found(place, str(place), dict(place.walk(math.inf)))
        case "file" if _suffix(place.name) in _LISTS:
            return _listed(_lines(place), str(place), [place.parent, locate(".")])
        case "file" if kind := _KINDS.get(_suffix(place.name)):
            return Listing(kind, str(place.parent), place.parent, {place.name: place.stamp()}, alone=True)
        case "file":
            raise InputError(f"the input {place} is not an image, a .npy file, a .parquet file or a .txt list of files")
    return _matched(place)


def _matched(pattern: Place) -> Listing:
    folder, parts = pattern, list[str]()
    while _WILDCARD.search(folder.path) and "/" in folder.path and not folder.kind():
        folder, parts = folder.parent, [folder.name, *parts]
    if not parts or not _WILDCARD.search(parts[0]) or folder.kind() != "folder":
        raise InputError(f"the input {pattern} does not exist")
    files = dict(folder.walk(math.inf if "**" in parts else len(parts)))
    wanted = {name: stamp for name, stamp in files.items() if _matches(name.split("/"), parts) or _is_manifest(name)}
    if all(map(_is_manifest, wanted)) and "**" not in parts:
        raise InputError(f"the input {pattern} matches no file. A * stays within one folder, and ** goes to any depth")
    return _found(folder, str(pattern), wanted)


def _matches(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not names or not parts:
        return not names and not parts
    if parts[0] == "**":
        return len(parts) == 1 or _matches(names, parts[1:]) or _matches(names[1:], parts)
    return fnmatch.fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])


def _is_manifest(name: str) -> bool:
    return name == MANIFEST or name.endswith(f"/{MANIFEST}")


def _found(folder: Place, title: str, files: dict[str, int]) -> Listing:
    """Those of the commonest kind. A job's output is input only when it is itself what was named."""
    outputs = tuple(name.removesuffix(MANIFEST) for name in files if _is_manifest(name))
    own = tuple(output or "_" for output in outputs)
    files = {name: stamp for name, stamp in files.items() if not name.startswith(own)} if own else files
    kind = _commonest_kind(files)
    others = Counter(_suffix(name) or "without an extension" for name in files if _KINDS.get(_suffix(name), "") != kind)
    named = ", ".join(f"{count:,} {suffix!a}" for suffix, count in others.most_common(5)).replace("'", "")
    if kind is None:
        raise InputError(f"the input {title} has no {_EXPECTED}" + f", only other files: {named}" * bool(others))
    if others:
        logger.warning("Leaving out the files in %s that are not %s files: %s.", title, kind, named)
        files = {name: stamp for name, stamp in files.items() if _KINDS.get(_suffix(name)) == kind}
    if kind == "parquet":  # as for Arrow and Spark, `_temporary/` and the like are no part of a table
        files = {name: stamp for name, stamp in files.items() if "/_" not in f"/{name}"} or files
    return Listing(kind, str(folder), folder, files)


def _commonest_kind(names: Iterable[str]) -> Kind | None:
    counts = Counter(kind for name in names if (kind := _KINDS.get(_suffix(name))))
    return max(sorted(counts), key=counts.__getitem__, default=None)


def _suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _lines(file: Place) -> list[str]:
    content = file.read()
    text = content.decode(json.detect_encoding(content), "surrogateescape")
    lines = (line.strip() for line in re.split(r"[\r\n]", text))
    # Windows puts quotes around the paths that it copies.
    return [line[1:-1] if re.fullmatch('".+"', line) else line for line in lines if line]


def _listed(entries: Sequence[str], title: str, folders: Sequence[Place]) -> Listing:
    """Each entry is an input, whatever its extension, and is its own id."""
    names = list(dict.fromkeys(entries))
    if not names:
        raise InputError(f"the list {title} names no file")
    if "\0" in names[0]:
        raise InputError(f"{title} is not a list of paths, with one on each line")
    if len(names) < len(entries):
        logger.warning("%s repeats %d of its files. Each is run once.", title, len(entries) - len(names))
    if in_store := [name for name in names if is_uri(name)]:
        if len(in_store) < len(names) or not all(name.startswith("s3://") for name in names):
            raise InputError(f"{title} must name only local paths, or only s3:// ones. It has {in_store[0]!r}")
        folders = [locate(names[0]) if isinstance(folders[0], LocalPlace) else folders[0]]
    folder = next((folder for folder in folders if any((folder / name).stamp() for name in names[:20])), folders[0])
    stamps = _stamps(folder, names)
    if not any(stamp and (folder / name).kind() == "file" for name, stamp in stamps.items()):
        if (first := folder / names[0]).kind():  # which raises if it is forbidden
            raise InputError(f"the input lists folders, such as {first}. Name one folder, or a quoted glob with **")
        raise InputError(f"the input lists no file that exists. The first would be {first}")
    return Listing(_commonest_kind(names) or "image", title, folder, stamps)


def _stamps(folder: Place, names: list[str]) -> dict[str, int]:
    def stamps_from(start: int) -> list[int]:
        return [(folder / name).stamp() for name in names[start : start + step]]

    step = _STAMPS_AT_ONCE if folder.threads == 1 else 1
    stamps = map_with_retries("list the input", stamps_from, range(0, len(names), step), folder.threads)
    return dict(zip(names, itertools.chain.from_iterable(stamps), strict=True))
