"""How a job's time, and its driver's memory, grow with the number of inputs, for a first run and a no-op rerun.

The inputs are tiny JPEGs and the model is one pooling layer, so that the job's own overhead is what is measured.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

DRIVER = """
import dataclasses, json, re, pathlib, clserve
op = clserve.ops.GlobalAvgPool()
summary = clserve.run_job(clserve.JobSpec(model=op, input="in", output="out", mean=0, device="cpu", address="local"))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
print(json.dumps(dataclasses.asdict(summary) | {"peak": peak}))
"""


def grey_jpeg(level: int) -> bytes:
    Image.new("L", (32, 32), level).save(file := io.BytesIO(), "JPEG", quality=100)
    return file.getvalue()


def measure(count: int) -> tuple[dict[str, float], dict[str, float]]:
    jpegs = [grey_jpeg(level) for level in range(256)]
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(count):
            (folder := Path(scratch, "in", f"n{number // 1000:08}")).mkdir(parents=True, exist_ok=True)
            (folder / f"photo_{number:08}.jpg").write_bytes(jpegs[number % 256])
        first, again = (json.loads(subprocess.check_output([sys.executable, "-c", DRIVER], cwd=scratch)) for _ in "12")
        levels = np.stack(pq.read_table(Path(scratch, "out")).sort_by("id")["output"].to_pylist()).reshape(count, 3)
    np.testing.assert_allclose(levels[:, 0] * 255, np.arange(count) % 256, atol=0.01)
    return first, again


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 30_000, 100_000])
    counts = parser.parse_args().counts
    measure(10)  # compiles the kernels
    print(f"{'inputs':>9} {'seconds':>8} {'driver, MB':>11} {'each further input':>26} {'again, s':>9} {'MB':>5}")
    before = None
    for count in counts:
        run, again = measure(count)
        further = ""
        if before:
            seconds, memory = ((run[key] - before[key]) / (count - before["total"]) for key in ("seconds", "peak"))
            further = f"{seconds * 1e6:.0f} us, {memory:.0f} bytes"
        line = f"{count:9,} {run['seconds']:8.1f} {run['peak'] / 1e6:11.0f} {further:>26}"
        print(f"{line} {again['seconds']:9.1f} {again['peak'] / 1e6:5.0f}", flush=True)
        before = run


if __name__ == "__main__":
    main()
