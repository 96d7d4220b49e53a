"""Drivers that never close their pool."""

import signal
import subprocess
import sys
from pathlib import Path

from tests.support.census import other_processes
from tests.support.workload import wait_until

DRIVER = """
import itertools, os, signal, sys
import numpy as np
from clserve import Pool, ops

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits an ignored one
environment = dict(os.environ)
pool = Pool(device="cpu")
assert dict(os.environ) == environment
print(sys.modules["ray"]._private.worker._global_node.temp_dir, flush=True)
if sys.stdin.read():
    for _ in pool.imap(ops.Pad(pads=1), itertools.repeat(np.ones((1, 1, 8, 8), np.float32))):
        print(flush=True)
"""

for ending in ("kill", "exit", "Ctrl-C"):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    driver = subprocess.Popen([sys.executable, "-c", DRIVER], text=True, **pipes)
    folder = driver.stdout.readline().strip()
    assert folder, driver.stderr.read()
    if ending == "Ctrl-C":
        driver.stdin.write("work")
        driver.stdin.close()
        assert driver.stdout.readline()
        driver.send_signal(signal.SIGINT)
        driver.stdout.read()
        assert driver.stderr.read().endswith("KeyboardInterrupt\n")
        assert driver.wait() != 0
    else:
        if ending == "kill":
            driver.kill()
        assert driver.communicate() == ("", "")
        assert ending == "kill" or driver.returncode == 0
    wait_until(lambda: other_processes() == [])
    assert not Path(folder).exists()
