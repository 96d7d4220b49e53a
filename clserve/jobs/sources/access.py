"""Decides whether an input that cannot be read is itself at fault."""

import contextlib
import errno
import functools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Self, TypeVar

from clserve.errors import InputError
from clserve.jobs.places import Place, reason
from clserve.jobs.places.outages import Outage, is_storage_error, is_transient

T = TypeVar("T")


class AccessError(InputError):
    """The storage would not give an input's file, so nothing is known of its content."""

    file: Place


def read_failure(file: Place, error: BaseException, prefix: str = "cannot be read") -> InputError:
    """What takes the place of an input. Raises `Outage` if the error may pass."""
    if is_transient(error):
        raise Outage(f"{file}: {reason(error)}") from error
    if not is_storage_error(error):
        return InputError(f"{prefix}: {reason(error)}")
    failure = AccessError(f"{prefix}: {reason(error)}")
    failure.file = file
    return failure


def guarded(read: Callable[[], Generator[T, None, None]], probes: Sequence[Place]) -> Generator[T, None, None]:
    """Raises `Outage` in place of an `AccessError`, unless one of `probes` can be read and its own file still cannot.

    Expired credentials and a lost mount give the same errors as a file that is forbidden or missing.
    """
    confirmed = None
    with contextlib.closing(read()) as items:
        for item in items:
            if isinstance(item, AccessError) and item is not confirmed:
                if not any(map(_is_readable, probes)):
                    raise Outage(f"{item.file} {item}. Nor can other inputs, so check the credentials or the mount")
                if _is_readable(item.file):
                    raise Outage(f"{item.file} {item}")
                confirmed = item
            yield item


def _is_readable(file: Place) -> bool:
    try:
        with file.open() as opened:
            opened.read(1)
    except (OSError, ValueError) as error:
        read_failure(file, error)
        return False
    return True


class TableFile(NamedTuple):
    """A file of many rows, as it was when the job began."""

    place: Place
    stamp: int
    fingerprint: int | None

    @classmethod
    def of(cls, place: Place, stamp: int) -> Self:
        return cls(place, stamp, place.fingerprint())

    def check_unchanged(self) -> None:
        """Rows are found by position, so those of a rewritten table would get the wrong ids."""
        if (stamp := self.place.stamp()) == self.stamp:
            return
        message = f"{self.place.name!r} changed or went away while the job ran"
        if not stamp:
            raise FileNotFoundError(errno.ENOENT, message)
        if self.fingerprint is None or _fingerprint(self.place, stamp) != self.fingerprint:
            raise InputError(message)


@functools.lru_cache(64)
def _fingerprint(place: Place, stamp: int) -> int | None:
    """Taken once for each stamp."""
    return place.fingerprint()
