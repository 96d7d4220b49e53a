import contextlib
import subprocess
import sys

import psutil
import pytest

from clserve.cluster.activity import kill_process, sample_activity
from tests.support.workload import wait_until

SPIN = "while True: pass"
SLEEP = "import time; time.sleep(600)"


@contextlib.contextmanager
def running(code):
    with subprocess.Popen([sys.executable, "-c", f"print(flush=True)\n{code}"], stdout=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        try:
            child.stdout.readline()
            yield process
        finally:
            for each in [*process.children(), process]:
                kill_process(each.pid)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (SLEEP, "idle"),
        (SPIN, "busy"),
        (f"import threading; threading.Thread(target=exec, args=[{SPIN!r}]).start(); {SLEEP}", "busy"),
    ],
)
def test_a_process_is_busy_if_any_thread_computes(code, expected):
    with running(code) as process:
        assert sample_activity(process.pid) == expected


def test_a_process_that_waits_for_its_linker_is_busy():
    code = f"import subprocess, sys; c = subprocess.Popen([sys.executable, '-c', {SPIN!r}]); c.wait()"
    with running(code) as process:
        wait_until(process.children)
        assert sample_activity(process.pid) == "busy"


def test_a_stopped_process_and_a_missing_task():
    with running(SPIN) as process:
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        assert sample_activity(process.pid) == "stopped"
    assert sample_activity("no-such-task") == "absent"
