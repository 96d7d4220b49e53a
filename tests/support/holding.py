"""Batches that misbehave inside a worker."""

import contextlib
import functools
import inspect
import os
import resource
import tempfile
import time
from pathlib import Path

import ray

from clserve import DeviceError
from tests.support.workload import batch, wait_until


class _Unpickles:
    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


def poison():
    """Aborts the worker that reads it, as a faulty OpenCL driver would."""
    return ray.put(_Unpickles(_abort))


def unreadable():
    """Fails in the worker that reads it, and does it no harm."""
    return ray.put(_Unpickles(int, "not a number"))


def hanging():
    """Never leaves the device of the worker that reads it."""
    return ray.put(_Unpickles(_before_each_run, time.sleep, 3600))


def spinning(seconds, rows):
    """A reference to `batch(0, rows)` that keeps the device of the worker that reads it busy for that long, once."""
    return ray.put(_Unpickles(_spin_once, seconds, rows))


def device_breaker():
    """Breaks the device of the worker that reads it."""
    return ray.put(_Unpickles(_before_each_run, _fail_as_a_device))


@contextlib.contextmanager
def device_slower():
    """Gives a reference to `batch(0)` that slows the device of the worker that reads it, until the block ends."""
    with _flag() as flag:
        yield ray.put(_Unpickles(_before_each_run, _sleep_if_exists, flag))


@contextlib.contextmanager
def held_batch():
    """Gives a reference to `batch(0)` that no worker can finish until the block ends."""
    with _flag() as flag:
        yield ray.put(_Unpickles(_batch_once_released, flag))


@contextlib.contextmanager
def _flag():
    handle, flag = tempfile.mkstemp()
    os.close(handle)
    try:
        yield flag
    finally:
        Path(flag).unlink()


def _abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _batch_once_released(flag):
    wait_until(lambda: not Path(flag).exists())
    return batch(0)


def _before_each_run(function, *arguments):
    from clserve.runtime.plan import Plan

    enqueue = inspect.unwrap(Plan.enqueue)

    @functools.wraps(enqueue)
    def patched(*own):
        function(*arguments)
        return enqueue(*own)

    Plan.enqueue = patched
    return batch(0)


def _spin_once(seconds, rows):
    waits = [seconds]

    def spin():
        end = time.monotonic() + (waits.pop() if waits else 0)
        while time.monotonic() < end:
            pass

    _before_each_run(spin)
    return batch(0, rows)


def _fail_as_a_device():
    raise DeviceError("the device fell off the bus")


def _sleep_if_exists(flag):
    time.sleep(0.3 * Path(flag).exists())
