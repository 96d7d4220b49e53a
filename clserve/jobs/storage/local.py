"""Paths on a local or mounted disk. `pyarrow.fs` can neither sync a file nor open one whose name is not UTF-8."""

import errno
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, Self

from clserve.jobs.storage.outages import is_transient
from clserve.jobs.storage.path import StoragePath, hash_stat, is_hidden

_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10


class LocalPath(StoragePath):
    threads = most_threads = 1

    def __str__(self) -> str:
        return self.path

    def kind(self) -> Literal["file", "folder"] | None:
        try:
            return "folder" if stat.S_ISDIR(Path(self.path).stat().st_mode) else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def stat_hash(self) -> int:
        return _stat_hash(self.path)

    def fingerprint(self) -> int:
        """Hashes samples of the content in place of ctime. mtime alone is not enough, since tools restore it."""
        with self.open() as file:
            found, crc = os.fstat(file.fileno()), 0
            last = max(found.st_size - _SAMPLE_BYTES, 0)
            for offset in sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
                file.seek(offset)
                crc = zlib.crc32(file.read(_SAMPLE_BYTES), crc)
        return hash_stat(found.st_ino, found.st_size, found.st_mtime_ns, crc)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, depth: float) -> Iterator[tuple[str, int]]:
        return _walk(self.path, "", depth, ())

    def open(self) -> BinaryIO:
        if not stat.S_ISREG((file := Path(self.path)).stat().st_mode):  # opening a pipe would block
            raise OSError(errno.EINVAL, "Not a regular file", self.path)
        return file.open("rb")

    def write(self, content: bytes | memoryview) -> None:
        with Path(self.path).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def move(self, target: Self) -> None:
        Path(self.path).replace(target.path)
        with suppress(OSError):  # not every system can sync a folder
            folder = os.open(target.parent.path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def make_folder(self) -> None:
        Path(self.path).mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        Path(self.path).unlink(missing_ok=True)

    def remove_folder(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _stat_hash(path: str) -> int:
    try:
        found = os.stat(path)  # noqa: PTH116  (a Path for each of a million files would double the time)
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise
        return 0
    # Tools restore mtime, but none can set ctime.
    return hash_stat(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _walk(folder: str, prefix: str, depth: float, above: tuple[object, ...]) -> Iterator[tuple[str, int]]:
    found = Path(folder).stat()
    if (identity := (found.st_dev, found.st_ino)) in above:  # a symlink loop
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if not _is_folder(entry):
                yield prefix + entry.name, _stat_hash(entry.path)
            elif depth > 1:
                with suppress(FileNotFoundError):
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", depth - 1, (*above, identity))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if is_transient(error):
            raise
        return False  # a link that leads nowhere is an input that cannot be read
