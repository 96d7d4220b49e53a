"""Lists a shard's samples from its members' headers."""

import posixpath
import tarfile
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.jobs.sources.files import IMAGES, id_of_name
from clserve.jobs.storage import reason
from clserve.jobs.storage.path import is_hidden
from clserve.jobs.storage.read_ahead import ReadAhead

if TYPE_CHECKING:
    import pyarrow as pa

COLUMNS = ("data", "txt", "json", "cls")
MAX_MEMBER_BYTES = 256 << 20
MEMBER = np.dtype([("offset", "<i8"), ("size", "<i4")])
# In place of the size of a member that cannot be read.
MISSING, REPEATED, TOO_LARGE, NOT_A_FILE = range(-1, -5, -1)

_IMAGE_EXTENSIONS = {suffix[1:] for suffix in IMAGES.suffixes}
_MAX_HEADER_BYTES = 1 << 20
_MAX_PADDING_BYTES = 4 << 20  # tar fills its last record with zeros
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"PK\3\4")
COMPRESSED_ADVICE = "A compressed file can only be read from its start, so decompress it first"


class ShardIndex(NamedTuple):
    ids: "pa.Array"
    members: np.ndarray  # a `MEMBER` for each sample and column, in the order of the first column's offsets


def list_samples(file: ReadAhead, name: str, columns: Sequence[str]) -> ShardIndex:
    """A sample's members need not be next to each other, since `tar` packs a folder in no order."""
    from clserve.jobs.storage.arrow import texts

    rows, places, secondary = dict[str, int](), array("q"), set[int]()  # `places` has offsets and sizes
    for member in _members(file):
        folder, _, base = posixpath.normpath(member.name).rpartition("/")
        stem, extension = base.partition(".")[0], base.partition(".")[2].lower()
        if (
            member.isdir()
            or not extension
            or any(is_hidden(part) for part in (*folder.split("/"), base) if part != "..")
        ):
            continue
        key = f"{folder}/{stem}".lstrip("/")
        if key not in rows:
            rows[key] = len(rows)
            places.extend((member.offset_data, MISSING) * len(columns))
        if (column := "data" if extension.rpartition(".")[2] in _IMAGE_EXTENSIONS else extension) not in columns:
            continue
        at, is_secondary = 2 * (rows[key] * len(columns) + columns.index(column)), "." in extension
        # `cat.seg.png` is the image only if there is no `cat.jpg`.
        if places[at + 1] == MISSING or (at in secondary and not is_secondary):
            places[at], places[at + 1] = member.offset_data, _size(member)
            (secondary.add if is_secondary else secondary.discard)(at)
        elif is_secondary == (at in secondary):
            places[at + 1] = REPEATED
    members = np.frombuffer(places, "i8,i8").astype(MEMBER).reshape(len(rows), len(columns))
    order, keys = np.argsort(members["offset"][:, 0], kind="stable"), list(rows)
    return ShardIndex(texts(id_of_name(f"{name}/{keys[row]}") for row in order), members[order])


def _size(member: tarfile.TarInfo) -> int:
    if not member.isreg() or member.issparse():
        return NOT_A_FILE
    return member.size if member.size <= MAX_MEMBER_BYTES else TOO_LARGE


class _Headers(NamedTuple):
    """`tarfile` would read an extended header of any size."""

    file: ReadAhead

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header has {size:,} bytes")
        return self.file.read(size)

    def seek(self, offset: int) -> int:
        return self.file.seek(offset)

    def tell(self) -> int:
        return self.file.tell()


def _members(file: ReadAhead) -> Iterator[tarfile.TarInfo]:
    """Raises `InputError` unless the archive is whole: the samples that it has lost could not be listed as failed."""
    last, end = None, 0
    try:
        with tarfile.TarFile(fileobj=_Headers(file), encoding="utf-8") as archive:  # type: ignore[arg-type]
            while (member := archive.next()) is not None:
                if member.size < 0 or archive.offset <= end:
                    raise tarfile.ReadError(f"{member.name!r} has a negative size")
                last, end = member.name, archive.offset
                archive.members.clear()  # type: ignore[attr-defined]
                yield member
                file.seek(end)  # or else it would read the member's last byte, to check that it is there
    except (tarfile.TarError, ValueError, RecursionError) as error:
        if last is None:
            file.seek(0)
            is_compressed = file.read(8).startswith(_COMPRESSED)
            problem = f"is compressed. {COMPRESSED_ADVICE}" if is_compressed else f"is not a tar file: {reason(error)}"
            raise InputError(f"it {problem}") from None
    # `tarfile` also stops, in silence, at a header that is damaged or missing.
    file.seek(end)
    if file.size < end + tarfile.BLOCKSIZE:
        raise InputError(f"it is truncated, in or after the member {last!r}. Copy it again, or leave it out")
    if file.size > end + _MAX_PADDING_BYTES or file.read().strip(b"\0"):
        raise InputError(f"it is damaged, or joined to another, after the member {last!r}. Mend it, or leave it out")
