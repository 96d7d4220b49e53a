"""Starts that go wrong, each followed by another in the same process."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from clserve import DeviceError, Pool, cluster
from tests.support.census import other_processes
from tests.support.workload import CONV, assert_right, batches

environment = dict(os.environ)
cluster.release(cluster.acquire(None, 60))  # as a job does, before Ray is imported
assert dict(os.environ) == environment

raylet = sys.modules["ray._raylet"]
core_worker = raylet.CoreWorker
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.default_int_handler)
    # The worst moment: Ray's threads run, and it does not yet know that it must stop them.
    raylet.CoreWorker = lambda *given, number=number: (core_worker(*given), signal.raise_signal(number))[0]
    with pytest.raises(KeyboardInterrupt):
        Pool(1, "cpu")
    assert signal.getsignal(number) is signal.default_int_handler
    assert other_processes() == []
raylet.CoreWorker = core_worker

with tempfile.TemporaryDirectory() as folder:
    broken = "import os, sys\nif any('default_worker.py' in part for part in sys.orig_argv[:3]): os._exit(1)"
    Path(folder, "sitecustomize.py").write_text(broken)
    sys.path.insert(0, folder)
    with pytest.raises(DeviceError, match="No worker started"):
        Pool(1, "cpu", start_timeout=10)
    sys.path.remove(folder)

with Pool(1, "cpu") as pool:
    assert_right(pool.map(CONV, batches(2)), batches(2))
assert other_processes() == []
