"""Prints this machine's devices as JSON. A private Ray's head runs it while Ray starts, to save a pool the wait."""

import json
from dataclasses import asdict

from clserve.runtime.devices import devices, usable_cores

if __name__ == "__main__":
    print(json.dumps([list(map(asdict, devices())), usable_cores()]))
