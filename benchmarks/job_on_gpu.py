"""`clserve run` on a GPU, from files to logits in Parquet: ResNet-50 in fp16, with seeded weights and default flags.

    pip install '.[headline]'
    python -m benchmarks.job_on_gpu [jpegs] [photos] [arrays] [start]

jpegs: 500x375 and about 120 KB, against a PyTorch `DataLoader` loop and an nvJPEG loop. photos: 12 megapixels, against
`--decoder host`. arrays: uint8 .npy files. start: from the command to its first batch. Each run is a new process,
the sides are interleaved, and every result is checked, except that nvJPEG's error is only printed. The slow sides get
only a part of the files.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import job_gpu_peers
from benchmarks.headline.networks import export, network
from benchmarks.job_inputs import grainy_photo, write_files
from benchmarks.job_peers import MEAN, STD, load
from clserve.bench.timing import run_interleaved, timed

JOB = [sys.executable, "-m", "clserve", "run", "model.onnx", "--precision=fp16", "--address=local", "--json"]
JOB += [f"--mean={','.join(map(str, MEAN))}", f"--std={','.join(map(str, STD))}"]
IMAGE_FLAGS = "--resize=256", "--crop=224"
LIMIT = 0.1  # of each row's error, as a share of its distance from the mean row

Side = Callable[[], dict]


class Work:
    def __init__(self, home: Path, name: str, distinct: int, count: int, write: Callable[[int, Path], None]) -> None:
        self.home, self.name, self.count = home, name, count
        suffix = ".npy" if name == "arrays" else ".jpg"
        self._files = write_files(home / name, suffix, distinct, count, write)
        with ThreadPoolExecutor() as threads:
            pixels = np.stack(list(threads.map(np.load if suffix == ".npy" else load, self._files)))
        self._expected = job_gpu_peers.exact_logits(home / "model.pt", pixels)

    @property
    def kilobytes(self) -> float:
        return float(np.mean([file.stat().st_size for file in self._files]) / 1e3)

    def job(self, *flags: str, share: int = 1) -> Side:
        limit = [f"--limit={self.count // share}"] * (share > 1)
        return partial(self._run, [*JOB, self.name, "out", *flags, *limit], self.count // share, LIMIT)

    def peer(self, name: str, share: int, limit: float) -> Side:
        command = [sys.executable, job_gpu_peers.__file__, name, self.name, str(self.count // share)]
        return partial(self._run, command, self.count // share, limit)

    def _run(self, command: list[str], count: int, limit: float) -> dict:
        shutil.rmtree(self.home / "out", ignore_errors=True)
        seconds, ended = timed(partial(subprocess.run, command, cwd=self.home, capture_output=True, text=True))
        if ended.returncode:
            raise SystemExit(ended.stdout + ended.stderr)
        table = pq.read_table(self.home / "out")
        numbers = np.array([int(Path(name).stem) for name in table["id"].to_pylist()])
        if not np.array_equal(np.sort(numbers), np.arange(count)):
            raise SystemExit(f"{command}: a file is missing, or came twice.")
        logits = table.column(1).combine_chunks().flatten().to_numpy().reshape(count, -1)
        expected, spread = self._expected, np.linalg.norm(self._expected - self._expected.mean(0), axis=1)
        error = np.linalg.norm(logits - expected[numbers % len(expected)], axis=1) / spread[numbers % len(expected)]
        if not error.max() < limit:
            raise SystemExit(f"{command}: a result is off by {error.max():.2g}.")
        return json.loads(ended.stdout[ended.stdout.rindex("{") :]) | {
            "count": count,
            "whole": seconds,
            "error": np.median(error),
        }


def report(work: Work, sides: dict[str, Side], rounds: int) -> None:
    runs = run_interleaved(sides, rounds)
    rates = {side: np.array([run["inputs_per_second"] for run in each]) for side, each in runs.items()}
    print(f"{work.name} of {work.kilobytes:,.0f} KB. Medians, and clserve's rate over each side's.")
    for side, each in runs.items():
        whole, ratio = np.median([run["whole"] for run in each]), np.median(rates["clserve run"] / rates[side])
        rate = f"{np.median(rates[side]):7,.0f}/s once started {ratio:5.2f}x, error {each[0]['error']:.2f}"
        print(f"  {side:15} {each[0]['count']:8,} in {whole:5.1f} s, {rate}", each[0].get("limited_by", ""), flush=True)


def first_batch_seconds(work: Work) -> float:
    """As the job's own metrics show it."""
    shutil.rmtree(work.home / "out", ignore_errors=True)
    started, command = time.perf_counter(), [*JOB, work.name, "out", *IMAGE_FLAGS, "--metrics-port=0"]
    with subprocess.Popen(command, cwd=work.home, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        url = next(line.split()[1] for line in job.stderr if line.startswith("Metrics: "))
        while not re.search(rb'batches_total\{.*"ok".*\} [1-9]', urllib.request.urlopen(url).read()):
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        job.terminate()
        job.communicate()
    return seconds


def write_array(number: int, file: Path) -> None:
    np.save(file, np.asarray(grainy_photo(number, (224, 224), 7)))


def write_jpeg(size: tuple[int, int], grain: int, quality: int, number: int, file: Path) -> None:
    """As in ImageNet, small ones have Huffman tables of their own, and half of them are 4:4:4."""
    options = {"optimize": True, "subsampling": 2 * (number % 2)} if size[0] < 1000 else {}
    grainy_photo(number, size, grain).save(file, quality=quality, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["jpegs", "photos", "arrays", "start"])
    parser.add_argument("--files", type=int, default=200_000, help="and a fortieth as many photos")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    count, rounds = options.files, options.rounds

    with tempfile.TemporaryDirectory() as scratch:
        export(module := network("ResNet-50"), (home := Path(scratch)) / "model.onnx")
        job_gpu_peers.save(module, home / "model.pt")
        jpegs = Work(home, "jpegs", 2000, count, partial(write_jpeg, (500, 375), 7, 96))
        jpegs.job(*IMAGE_FLAGS, share=20)()  # fills the cache of programs
        if "jpegs" in options.parts:
            peers = {
                "DataLoader": jpegs.peer("data-loader", 20, LIMIT),
                "nvJPEG": jpegs.peer("nvjpeg", 10, np.inf),  # its pixels are not Pillow's
            }
            report(jpegs, {"clserve run": jpegs.job(*IMAGE_FLAGS), **peers}, rounds)
        if "photos" in options.parts:
            photos = Work(home, "photos", 32, count // 40, partial(write_jpeg, (4000, 3000), 5, 92))
            host = photos.job(*IMAGE_FLAGS, "--decoder=host", share=5)
            report(photos, {"clserve run": photos.job(*IMAGE_FLAGS), "--decoder host": host}, rounds)
        if "arrays" in options.parts:
            arrays = Work(home, "arrays", 2000, count, write_array)
            report(arrays, {"clserve run": arrays.job("--input-layout=NHWC")}, rounds)
        if "start" in options.parts:
            print("Seconds to the first batch:", *(f"{first_batch_seconds(jpegs):.1f}" for _ in range(rounds)))


if __name__ == "__main__":
    main()
