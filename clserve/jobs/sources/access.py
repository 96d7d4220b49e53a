"""Decides whether an input that cannot be read is itself at fault."""

import contextlib
import errno
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from clserve.errors import InputError
from clserve.jobs.sources.source import FileListing
from clserve.jobs.storage import StoragePath, reason
from clserve.jobs.storage.outages import Outage, is_storage_error, is_transient, map_with_retries

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NOTICE_SECONDS = 5.0
_LOCAL_STATS_PER_CALL = 4096  # on a disk, handing each to a thread would take longer than the stat itself


class AccessError(InputError):
    """The storage refused an input's file, so nothing is known of its content."""

    file: StoragePath
    is_confirmed = False  # as this file's own fault


def read_failure(file: StoragePath, error: BaseException, prefix: str = "cannot be read") -> InputError:
    """The error to yield in place of a record. Raises `Outage` if the cause is transient."""
    if is_transient(error):
        raise Outage(f"{file}: {reason(error)}") from error
    if not is_storage_error(error):
        return InputError(f"{prefix}: {reason(error)}")
    failure = AccessError(f"{prefix}: {reason(error)}")
    failure.file = file
    return failure


def detect_outages(
    read: Callable[[], Generator[T, None, None]], probes: Sequence[StoragePath]
) -> Generator[T, None, None]:
    """Raises `Outage` in place of an `AccessError`, unless a probe is readable and the file still is not.

    Expired credentials and a lost mount give the same errors as a file that is forbidden or missing.
    """
    with contextlib.closing(read()) as items:
        for item in items:
            if isinstance(item, AccessError) and not item.is_confirmed:
                if not any(map(_is_readable, probes)):
                    raise Outage(f"{item.file} {item}. Nor can other inputs, so check the credentials or the mount")
                if _is_readable(item.file):
                    raise Outage(f"{item.file} {item}")
                item.is_confirmed = True
            yield item


def _is_readable(file: StoragePath) -> bool:
    try:
        with file.open() as opened:
            opened.read(1)
    except (OSError, ValueError) as error:
        read_failure(file, error)  # raises for an outage
        return False
    return True


def stat_hashes_of(files: Iterable[StoragePath], threads: int) -> Iterator[int]:
    step, remaining = _LOCAL_STATS_PER_CALL if threads == 1 else 1, iter(files)
    groups = iter(lambda: list(itertools.islice(remaining, step)), [])
    hashes = map_with_retries("list the input", lambda group: [file.stat_hash() for file in group], groups, threads)
    return itertools.chain.from_iterable(hashes)


class TableFile(NamedTuple):
    """A file of many rows, as it was when the job began."""

    path: StoragePath
    stat_hash: int
    fingerprint: int | None

    @classmethod
    def of(cls, path: StoragePath, stat_hash: int) -> Self:
        return cls(path, stat_hash, path.fingerprint())

    def check_unchanged(self) -> None:
        """Rows are found by position, so those of a rewritten table would get the wrong ids."""
        if (stat_hash := self.path.stat_hash()) == self.stat_hash:
            return
        message = f"{self.path.name!r} changed or went away while the job ran"
        if not stat_hash:
            raise FileNotFoundError(errno.ENOENT, message)
        if self.fingerprint is None or _fingerprint(self.path, stat_hash) != self.fingerprint:
            raise InputError(message)


def scan_files(listing: FileListing, scan: Callable[[str, TableFile, threading.Event], T]) -> dict[str, T]:
    """Scans each file of the listing, in the order of their names. The event is set if the scans are to stop early."""

    def scan_one(name: str) -> T:
        path = listing.folder / name
        try:
            return scan(name, TableFile.of(path, listing.stat_hashes[name]), stop)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    names, stop, notice_at = sorted(listing.stat_hashes), threading.Event(), time.monotonic() + _NOTICE_SECONDS
    done = dict[str, T]()

    def tick() -> None:
        nonlocal notice_at
        if time.monotonic() > notice_at:
            notice_at = time.monotonic() + 3 * _NOTICE_SECONDS
            logger.info("Listing the rows of the input: %d of %d files are done.", len(done), len(names))

    try:
        scans = map_with_retries("read the input", scan_one, names, listing.folder.threads, tick)
        done.update(zip(names, scans, strict=True))
    finally:
        stop.set()
    return done


@functools.lru_cache(64)
def _fingerprint(path: StoragePath, stat_hash: int) -> int | None:
    """`stat_hash` is only part of the cache's key."""
    return path.fingerprint()
