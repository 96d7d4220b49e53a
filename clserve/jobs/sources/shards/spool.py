"""A bounded local copy of remote shards, so that listing one and reading its samples take a single download."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from typing import BinaryIO, cast

from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.read_ahead import ReadAhead

MAX_BYTES = 8 << 30
_SHARE_OF_FREE_SPACE = 4
_REQUEST_BYTES = 4 << 20


class Spool:
    """One temporary file without a name, which even `kill -9` does not leave behind. It is made on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptor = self._capacity = -1
        self._used = 0
        self._reserved: dict[StoragePath, range] = {}
        self._complete = set[StoragePath]()

    def __contains__(self, shard: StoragePath) -> bool:
        return shard in self._complete

    def add(self, shard: StoragePath, remote: ReadAhead) -> bool:
        """False if there is no room for it."""
        if (place := self._reserve(shard, remote.size)) is None:
            return False
        for offset in place[::_REQUEST_BYTES]:
            content = remote.read(_REQUEST_BYTES)
            try:
                if os.pwrite(self._descriptor, content, offset) < min(_REQUEST_BYTES, place.stop - offset):
                    return False
            except OSError:  # the disk has filled up since
                return False
        self._complete.add(shard)
        return True

    def open(self, shard: StoragePath) -> BinaryIO:
        return cast(BinaryIO, _Copy(self._descriptor, self._reserved[shard]))

    def _reserve(self, shard: StoragePath, size: int) -> range | None:
        with self._lock:
            if self._capacity < 0:
                self._create()
            if len(self._reserved.get(shard, ())) != size or not size:  # otherwise this is a retry
                if not 0 < size <= self._capacity - self._used:
                    return None
                self._reserved[shard] = range(self._used, self._used + size)
                self._used += size
            return self._reserved[shard]

    def _create(self) -> None:
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._descriptor, self._capacity = file.fileno(), min(MAX_BYTES, free // _SHARE_OF_FREE_SPACE)
        except OSError:
            self._capacity = 0


class _Copy(io.RawIOBase):
    """A part of the spool, as a file with a position of its own."""

    def __init__(self, descriptor: int, place: range) -> None:
        self._descriptor, self._place, self._position = descriptor, place, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._place))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        wanted = self._place[self._position :][: None if size < 0 else size]
        self._position += len(wanted)
        return os.pread(self._descriptor, len(wanted), wanted.start)
