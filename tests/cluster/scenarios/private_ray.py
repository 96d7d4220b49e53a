"""Two pools, then a third after both have closed, in a program that imported Ray first."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import ray

from clserve import Pool
from tests.support.census import other_processes, ray_process
from tests.support.workload import CONV, assert_right, batches, wait_until


def assert_works(pool):
    assert_right(pool.map(CONV, batches(4)), batches(4))


def assert_needs_its_token(address):
    ask = f"import ray; ray._raylet.GcsClient(address={address!r}).internal_kv_get(b'key', None)"
    stranger = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a guess", "RAY_py_gcs_connect_timeout_s": "1"}
    asked = subprocess.run([sys.executable, "-c", ask], env=os.environ | stranger, capture_output=True, text=True)
    assert asked.returncode != 0
    assert "Authentication" in asked.stderr, asked.stderr


logging.getLogger("clserve").addHandler(logging.NullHandler())  # its warning of the kill below is expected
terminations = []
signal.signal(signal.SIGTERM, lambda *_: terminations.append(1))
environment = dict(os.environ)

# Ray's processes must not share the fate of the thread that started them.
opened = []
opener = threading.Thread(target=lambda: opened.append(Pool(1, "cpu", metrics_port=0)))
opener.start()
opener.join()
(first,) = opened
with Pool(1, "cpu") as second:
    assert_works(first)
    first.close()
    assert psutil.Process(second.workers[0].pid).environ()["HOME"] == environment["HOME"]
    assert_needs_its_token(ray.get_runtime_context().gcs_address)
    os.kill(second.workers[0].pid, signal.SIGKILL)
    assert_works(second)
    assert dict(os.environ) == environment
    folder = Path(ray_process("head").cmdline()[-2])
    (stale,) = second.map(CONV, batches(1), refs=True)
    job = ray.get_runtime_context().get_job_id()
assert not ray.is_initialized()
assert other_processes() == []
assert not folder.exists()

with Pool(device="cpu") as third:
    assert ray.get_runtime_context().get_job_id() != job
    assert "keep one pool open" in str(third.submit(CONV, stale).exception())
    results = third.map(CONV, batches(2, size=96))
    # The pool does not wait for the agent that sets these up, but the user's tasks still get them.
    own_environment = ray.remote(num_cpus=0, runtime_env={"env_vars": {"GREETING": "hello"}})
    assert ray.get(own_environment(lambda: os.environ["GREETING"]).remote(), timeout=60) == "hello"
assert_right(results, batches(2, size=96))
assert other_processes() == []
assert dict(os.environ) == environment
assert not any(Path(tempfile.gettempdir()).iterdir())
assert "pyopencl" not in sys.modules

os.kill(os.getpid(), signal.SIGTERM)
wait_until(lambda: terminations)
