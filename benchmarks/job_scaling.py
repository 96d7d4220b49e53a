"""How a job's time, and its driver's memory, grow at ten times the inputs, for a first run and a no-op rerun.

The inputs are tiny JPEGs, as files or in shards of 10,000, or the rows of one CSV, each with a kept text of 200 bytes.
The model is one pooling layer, so that the job's own overhead is what is measured. Start-up is the time for 10 inputs.
"""

import argparse
import functools
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from clserve.bench.timing import run_interleaved

DRIVER = """
import dataclasses, json, re, pathlib, sys, numpy, clserve
def grey(row):
    return numpy.full((3, 1, 1), int(row["level"]) / 255, numpy.float32)
options = {"files": {"mean": 0}, "shards": {"mean": 0, "keep_columns": "cls"}}
options["csv"] = {"preprocess": grey, "keep_columns": "text"}
op, where = clserve.ops.GlobalAvgPool(), {"device": "cpu", "address": "local"}
summary = clserve.run_job(clserve.JobSpec(model=op, input="in", output="out", **where, **options[sys.argv[1]]))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
print(json.dumps(dataclasses.asdict(summary) | {"peak": peak}))
"""
SHARD_SAMPLES = 10_000
FEW = 10


@functools.cache
def grey_jpeg(level: int) -> bytes:
    Image.new("L", (32, 32), level).save(file := io.BytesIO(), "JPEG", quality=100)
    return file.getvalue()


def write_files(folder: Path, count: int) -> None:
    for number in range(count):
        (inner := folder / f"n{number // 1000:08}").mkdir(exist_ok=True)
        (inner / f"photo_{number:08}.jpg").write_bytes(grey_jpeg(number % 256))


def write_shards(folder: Path, count: int) -> None:
    for start in range(0, count, SHARD_SAMPLES):
        with tarfile.open(folder / f"{start // SHARD_SAMPLES:05}.tar", "w") as archive:
            for number in range(start, min(start + SHARD_SAMPLES, count)):
                for extension, content in (("jpg", grey_jpeg(number % 256)), ("cls", b"7")):
                    (member := tarfile.TarInfo(f"{number:09}.{extension}")).size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def write_csv(folder: Path, count: int) -> None:
    with (folder / "rows.csv").open("w") as file:
        file.write("level,text\n")
        file.writelines(f'{number % 256},"{number:08}{"a few, words" * 16}"\n' for number in range(count))


KINDS = {"files": (write_files, 10_000), "shards": (write_shards, 10_000), "csv": (write_csv, 50_000)}


def measure(kind: str, home: Path, count: int) -> dict[str, float]:
    shutil.rmtree(home / "out", ignore_errors=True)
    first, again = (json.loads(subprocess.check_output([sys.executable, "-c", DRIVER, kind], cwd=home)) for _ in "12")
    levels = np.stack(pq.read_table(home / "out").sort_by("id")["output"].to_pylist()).reshape(count, 3)
    np.testing.assert_allclose(levels[:, 0] * 255, np.arange(count) % 256, atol=0.01)
    return {"seconds": first["seconds"], "peak": first["peak"], "again": again["seconds"], "peak again": again["peak"]}


def report(kind: str, small: int, rounds: int) -> None:
    counts, sides = (FEW, small, 10 * small), {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            (folder := Path(scratch, str(count), "in")).mkdir(parents=True)
            KINDS[kind][0](folder, count)
            sides[str(count)] = functools.partial(measure, kind, folder.parent, count)
        sides[str(FEW)]()  # compiles the kernels
        samples = run_interleaved(sides, rounds).values()
    runs = [{key: statistics.median(run[key] for run in each) for key in each[0]} for each in samples]
    for count, run in zip(counts, runs, strict=True):
        first = f"{run['seconds']:8.1f} {run['peak'] / 1e6:11.0f}"
        print(f"{kind:6} {count:9,} {first} {run['again']:9.1f} {run['peak again'] / 1e6:5.0f}")
    few, one, ten = runs
    further = {key: (ten[key] - one[key]) / (9 * small) for key in one}
    print(
        f"{kind:6} takes {(ten['seconds'] - few['seconds']) / (one['seconds'] - few['seconds']):.1f} times the time "
        f"after start-up. Each further input: {further['seconds'] * 1e6:.0f} us and {further['peak']:.0f} bytes, "
        f"or {further['peak again']:.0f} bytes in a rerun.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--inputs", type=int, help="the smaller count (default 10,000, or 50,000 for csv)")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the start")
    print(f"{'inputs':>16} {'seconds':>8} {'driver, MB':>11} {'again, s':>9} {'MB':>5}")
    for kind in arguments.kinds:
        report(kind, arguments.inputs or KINDS[kind][1], arguments.rounds)


if __name__ == "__main__":
    main()
