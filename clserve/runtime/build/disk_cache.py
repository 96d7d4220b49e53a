"""A folder of checksummed entries. Any damage to it results in a cache miss, never an error."""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path

_log = logging.getLogger("clserve")
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.(bin|\w+\.tmp)")
_DIGEST_BYTES = 32
MAX_BYTES = 256 << 20


class DiskCache:
    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._warned = False

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            if not path.is_file() or path.stat().st_size > self._max_bytes:
                return None
            entry = path.read_bytes()
        except OSError:
            return None
        payload = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _digest(key, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction is by modification time
        return payload

    def put(self, key: str, payload: bytes) -> None:
        """Writes atomically by rename, so that other processes see a whole entry or none."""
        path = self._path(key)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(prefix=f"{path.stem}.", suffix=".tmp", dir=self._folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_digest(key, payload) + payload)
                Path(name).chmod(0o644)  # so that a cache baked into a container image is readable by any user
                Path(name).replace(path)
            finally:
                Path(name).unlink(missing_ok=True)
            self._evict()
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning("Compiled programs cannot be kept in %s (%s); set CLSERVE_CACHE_DIR.", self._folder, error)

    def is_empty(self) -> bool:
        try:
            return not any(_ENTRY_NAME.fullmatch(path.name) for path in self._folder.iterdir())
        except OSError:
            return True

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"

    def _evict(self) -> None:
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):  # another process may be evicting too
                if _ENTRY_NAME.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in entries) - self._max_bytes
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= size


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
