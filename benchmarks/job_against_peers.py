"""`clserve run` against what users would write instead on a CPU: ResNet-18 over a folder of JPEGs, to Parquet.

The peer is Ray Data with ONNX Runtime, at the better of two designs. Each run is a new process, the sides are
interleaved, and every result is checked. clserve's programs are already in its cache. It needs the `demo` and `data`
extras, and onnxruntime.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from clserve.bench.timing import timed

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "")]
from resnet import MEAN, STD, resnet

from benchmarks.job_comparison import Run, compare, report
from benchmarks.job_inputs import grainy_photo, write_files

REPOSITORY = "timm/resnet18.a1_in1k"
PEERS = Path(__file__).with_name("job_peers.py")
DISTINCT = 2000


def write_photos(folder: Path, count: int) -> None:
    """At ImageNet's usual 500x375."""
    write_files(folder, ".jpg", DISTINCT, count, lambda n, file: grainy_photo(n, (500, 375), 0).save(file, quality=90))


def write_model(home: Path, models: Path | None) -> None:
    if models is None:
        from huggingface_hub import hf_hub_download

        weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    else:
        weights = load_file(models / REPOSITORY / "model.safetensors")
    onnx.save(resnet(weights), home / "resnet18.onnx")


def run(command: list[str], home: Path) -> Run:
    shutil.rmtree(home / "out", ignore_errors=True)
    seconds, ended = timed(
        partial(subprocess.run, [sys.executable, *command], cwd=home, capture_output=True, text=True)
    )
    if ended.returncode:
        raise SystemExit(ended.stdout + ended.stderr)
    table = pq.read_table(home / "out").sort_by("id")
    if table["id"].to_pylist() != sorted(path.name for path in (home / "in").iterdir()):
        raise SystemExit(f"{command}: an image is missing, or came twice.")
    rate = json.loads(ended.stdout[ended.stdout.rindex("{") :])["inputs_per_second"]
    return Run(seconds, rate, np.stack(table["logits"].to_numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[2000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--readers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="holds <repository>/<file>, instead of the hub")
    options = parser.parse_args()

    flags = {"resize": 256, "crop": 224, "mean": ",".join(map(str, MEAN)), "std": ",".join(map(str, STD))}
    flags |= {"device": "cpu", "readers": options.readers}
    job = ["-m", "clserve", "run", "resnet18.onnx", "in", "out", "--json", "--address=local"]
    sides = {"clserve run": job + [f"--{flag}={value}" for flag, value in flags.items()]}
    for peer in ["ray-data-fused", "ray-data-staged"]:
        sides[peer] = [str(PEERS), peer, str(options.readers)]

    with tempfile.TemporaryDirectory() as scratch:
        write_model(home := Path(scratch), options.models)
        write_photos(home / "in", 70)
        for command in sides.values():  # fills the caches of programs and of files
            run(command, home)
        for count in options.images:
            shutil.rmtree(home / "in")
            write_photos(home / "in", count)
            runs = {side: partial(run, command, home) for side, command in sides.items()}
            report(f"{count:,} JPEGs", compare(runs, options.rounds, limit=1e-4))


if __name__ == "__main__":
    main()
