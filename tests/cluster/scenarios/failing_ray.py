"""The private Ray fails in each way that it can. Every case opens a new pool in the process that saw the last."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from clserve import BatchError, Error, Pool
from clserve.errors import ClusterError
from tests.support.census import other_processes, ray_process
from tests.support.workload import CONV, assert_right, batch, batches, wait_until

TEMP = Path(tempfile.gettempdir())


def assert_works(pool):
    assert_right(pool.map(CONV, batches(2)), batches(2))


def assert_fails(pool, cause, disturb):
    """Each batch passes through the object store, whose socket Ray's core cannot survive losing."""
    import ray

    def consume():
        large = np.ones((2, 3, 128, 128), np.float32)
        for number, result in enumerate(pool.imap(CONV, itertools.repeat(large), refs=True)):
            if number == 0:
                held = ray.get(result)  # in the store's memory, which is told when this is dropped
                disturb()
        return held

    with pytest.raises(Error, match=cause) as failure:
        consume()
    assert isinstance(failure.value.__cause__ if isinstance(failure.value, BatchError) else failure.value, ClusterError)
    with pytest.raises(ClusterError, match=cause):
        pool.submit(CONV, batch(0))


def signalled(name, number, cause):
    with Pool(1, "cpu", max_retries=0) as pool:
        assert_fails(pool, cause, lambda: ray_process(name).send_signal(number))


def everything_terminated():
    """As by systemd, for a driver that handles the signal."""

    def terminate():
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()

    with Pool(1, "cpu", max_retries=0) as pool:
        assert_fails(pool, "The private Ray failed", terminate)


def head_killed_above_a_frozen_worker():
    with Pool(1, "cpu") as pool:
        assert_works(pool)
        os.kill(pool.workers[0].pid, signal.SIGSTOP)
        waiting = pool.submit(CONV, batch(0))
        ray_process("head").kill()
        assert "its head process" in str(waiting.exception())


def gcs_killed_under_two_idle_pools():
    with Pool(1, "cpu") as first, Pool(1, "cpu") as second:
        ray_process("gcs_server").kill()
        wait_until(lambda: not first.workers and not second.workers)
        with Pool(1, "cpu") as third:
            for pool in (first, second):
                with pytest.raises(ClusterError, match=r"its GCS .* SIGKILL"):
                    pool.map(CONV, batches(1))
                pool.close()
            assert_works(third)


def gcs_stopped_while_pools_start_and_close():
    with Pool(1, "cpu"):
        ray_process("gcs_server").suspend()
        with pytest.raises(ClusterError, match=r"its GCS .* stopped"):
            Pool(1, "cpu")


def head_stopped():
    with Pool(1, "cpu") as pool:
        ray_process("head").suspend()
        assert_works(pool)


def folder_full():
    def fill():
        with contextlib.suppress(OSError):
            (TEMP / "filler").write_bytes(bytes(64 << 20))

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", TEMP], check=True)
    with Pool(1, "cpu") as pool:
        assert_fails(pool, "is full.*TMPDIR", fill)
    fill()
    with pytest.raises(ClusterError, match="TMPDIR"):
        Pool(1, "cpu")
    (TEMP / "filler").unlink()


CASES = {
    "raylet killed": lambda: signalled("raylet", signal.SIGKILL, "its raylet .* SIGKILL"),
    "raylet terminated": lambda: signalled("raylet", signal.SIGTERM, "its raylet"),
    "agent killed": lambda: signalled("ray::RuntimeEnvAgent", signal.SIGKILL, "its raylet"),
    "GCS terminated": lambda: signalled("gcs_server", signal.SIGTERM, "its GCS"),
    "everything terminated": everything_terminated,
    "GCS stopped": gcs_stopped_while_pools_start_and_close,
    "GCS killed": gcs_killed_under_two_idle_pools,
    "head killed": head_killed_above_a_frozen_worker,
    "head stopped": head_stopped,
    "folder full": folder_full,
}

assert psutil.Process().ppid() == 1, "as in a container, where Ray's core is quickest to exit"
for name in sys.argv[1:] or CASES:
    print(name, flush=True)
    CASES[name]()
    assert other_processes() == []
    assert list(TEMP.iterdir()) == []
with Pool(1, "cpu") as last:
    assert_works(last)
