"""Tells a storage outage from a fault of one file, and waits for it to end."""

import errno
import itertools
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from clserve.errors import Error, reason

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_MAX_OUTAGE_SECONDS = 90.0
_FIRST_DELAY, _MAX_DELAY = 0.25, 4.0
_NOTICE_SECONDS = 15.0
_TICK_SECONDS = 0.2

# Faults of a disk, a mount, the network or this machine's resources. Not every system has them all.
_ERRNO_NAMES = (
    "EIO ESTALE EREMOTEIO ENODEV ENXIO ENOLINK ECOMM EKEYEXPIRED EAGAIN EBUSY EINTR EMFILE ENFILE ENOBUFS ENOMEM "
    "ETIMEDOUT ENOTCONN ESHUTDOWN ECONNABORTED ECONNREFUSED ECONNRESET EHOSTDOWN EHOSTUNREACH ENETDOWN ENETRESET "
    "ENETUNREACH"
)
_TRANSIENT_ERRNOS = {getattr(errno, name) for name in _ERRNO_NAMES.split() if hasattr(errno, name)}
# Arrow gives the AWS SDK's error only as text.
_S3_ERROR = re.compile(r"AWS Error ([^:]+) during \w+ operation")
_TRANSIENT_S3_ERRORS = re.compile(
    r"INTERNAL_FAILURE|NETWORK_CONNECTION|REQUEST_TIMEOUT|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING"
    r"|UNKNOWN \(HTTP status (-1|0|2\d\d|408|429|499|5(?!01)\d\d)\)"  # a 2xx answer can break off, or hold an error
)
_WRONG_TLS = re.compile(r"curlCode: (60|77),|wrong version number")  # a certificate, or https:// for a plain server


class Outage(OSError):
    """The storage fails for now, and no file is at fault."""


class OutageTooLong(Error):
    """Neither an `OSError` nor a `ValueError`, so that nothing takes it for a bad file."""


def is_storage_error(error: BaseException) -> bool:
    """Arrow also raises `OSError` for a file whose content is damaged."""
    return isinstance(error, OSError) and bool(error.errno or isinstance(error, Outage) or _S3_ERROR.search(str(error)))


def is_transient(error: BaseException | None) -> bool:
    """Whether it, or the error that it was raised from, may go away by itself."""
    if error is None or isinstance(error, OutageTooLong):
        return False
    if isinstance(error, OSError):
        if isinstance(error, Outage | TimeoutError | ConnectionError) or error.errno in _TRANSIENT_ERRNOS:
            return True
        if found := _S3_ERROR.search(str(error)):
            return _TRANSIENT_S3_ERRORS.fullmatch(found[1]) is not None and not _WRONG_TLS.search(str(error))
    return is_transient(error.__cause__)


class Backoff:
    """Says when to try again, tells the user of the wait, and gives up after a long time without a success."""

    def __init__(self, action: str) -> None:
        self._action = action  # such as "write to s3://bucket/out"
        self._next_notice = 0.0
        self.succeeded()

    @property
    def seconds_left(self) -> float:
        return max(self._next_try - time.monotonic(), 0.0)

    @property
    def is_failing(self) -> bool:
        return self._attempts > 0

    def succeeded(self) -> None:
        self._attempts, self._since, self._next_try = 0, 0.0, 0.0

    def failed(self, error: BaseException) -> None:
        if self.seconds_left:  # requests that fail together count once
            return
        while not isinstance(error, OSError) and error.__cause__:  # a wrapper's advice is meant for a bad file
            error = error.__cause__
        file = getattr(error, "filename", None)
        now, why = time.monotonic(), f"{file}: " * bool(file) + reason(error).rstrip(".")
        if not self._attempts:
            self._since = now
        elif (left := self._since + _MAX_OUTAGE_SECONDS - now) <= 0:
            raise OutageTooLong(
                f"gave up trying to {self._action} after {now - self._since:.0f} s: {why}. "
                "If the location is right, the same command goes on from what was written"
            ) from error
        elif now >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            logger.warning("Waiting up to %.0f s to %s: %s.", left, self._action, why)
        self._next_try = now + min(_FIRST_DELAY * 2 ** min(self._attempts, 16), _MAX_DELAY)
        self._attempts += 1


def retry(action: str, attempt: Callable[[], R]) -> R:
    """Calls `attempt` until no outage stops it. Use it on the main thread, where Ctrl-C can end the wait."""
    backoff = Backoff(action)
    while True:
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            backoff.failed(error)
        time.sleep(backoff.seconds_left)


def map_with_retries(
    action: str, attempt: Callable[[T], R], items: Iterable[T], threads: int, tick: Callable[[], None] = lambda: None
) -> Generator[R, None, None]:
    """Maps on threads, in order. The calling thread does the waiting in an outage, and calls `tick` often."""
    executor, remaining = ThreadPoolExecutor(threads, "clserve-storage"), iter(items)
    ahead: deque[tuple[T, Future[R] | None]] = deque()

    def first_result() -> R:
        item, future = ahead[0]
        ahead[0] = item, None
        future = future or executor.submit(attempt, item)
        while not wait([future], _TICK_SECONDS).done:
            tick()
        return future.result()

    try:
        while True:
            more = itertools.islice(remaining, 4 * threads - len(ahead))
            ahead.extend((item, executor.submit(attempt, item)) for item in more)
            if not ahead:
                return
            yield retry(action, first_result)
            ahead.popleft()
            tick()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
