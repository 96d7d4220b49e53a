"""Makes the many small reads of a scan into few requests."""

import io
import threading
from concurrent.futures import CancelledError
from typing import BinaryIO

_MIN_WINDOW, _MAX_WINDOW = 8 << 10, 4 << 20
_MAX_GAP = 16 << 10  # reading through this much is cheaper than another request


class ReadAhead(io.RawIOBase):
    """Reads ever further ahead while reads are close together, and little after a long seek.

    Once `stop` is set it raises, so that a scan on another thread does not hold up Ctrl-C.
    """

    def __init__(self, file: BinaryIO, stop: threading.Event, is_local: bool = False) -> None:
        """For a local file the system reads ahead, so only what is asked for is read."""
        self._file = getattr(file, "raw", file) if is_local else file
        self._stop, self._max_window = stop, 0 if is_local else _MAX_WINDOW
        self.size = self._file.seek(0, io.SEEK_END)
        self._buffer, self._start, self._position = b"", 0, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = max(min(self.size if size < 0 else size, self.size - self._position), 0)
        if size and not self._start <= self._position <= self._start + len(self._buffer) - size:
            self._fill(size)
        content = self._buffer[self._position - self._start : self._position - self._start + size]
        self._position += len(content)
        return content

    def _fill(self, size: int) -> None:
        if self._stop.is_set():
            raise CancelledError
        is_near = self._start <= self._position <= self._start + len(self._buffer) + _MAX_GAP
        window = min(max(2 * len(self._buffer) * is_near, _MIN_WINDOW), self._max_window)
        kept = self._buffer[self._position - self._start :] if is_near else b""
        self._file.seek(self._position + len(kept))
        self._buffer, self._start = kept + self._file.read(max(size - len(kept), window)), self._position
