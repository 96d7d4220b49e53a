"""`clserve run` over small JPEGs in a local S3 server that answers each request 50 ms late.

    python -m benchmarks.job_s3_latency [CHECKOUT]

It needs SeaweedFS's `weed`, on its usual ports. With the folder of another checkout, it compares the two.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.job_comparison import Run, compare, report
from benchmarks.job_inputs import grainy_photo
from clserve.bench.timing import timed
from tests.jobs.scenarios import s3_store

LATENCY = 0.05
MODEL = "version: 1\nlayers: [{op: Normalize, mean: 0, std: 1}, {op: GlobalAvgPool}]\n"


def jpeg(number: int) -> bytes:
    grainy_photo(number, (64, 48), 7).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def run(checkout: Path, home: Path, endpoint: str, count: int) -> Run:
    shutil.rmtree(home / "out", ignore_errors=True)
    command = [sys.executable, "-m", "clserve", "run", "model.yaml", "s3://data/in", "out", "--address=local", "--json"]
    settings = {"AWS_ACCESS_KEY_ID": s3_store.KEY, "AWS_SECRET_ACCESS_KEY": s3_store.SECRET}
    settings |= {"AWS_ENDPOINT_URL": endpoint, "PYTHONPATH": str(checkout.absolute())}
    seconds, said = timed(partial(subprocess.check_output, command, cwd=home, env=os.environ | settings))
    table = pq.read_table(home / "out").sort_by("id")
    if table["id"].to_pylist() != [f"{number:06}.jpg" for number in range(count)]:
        raise SystemExit(f"{checkout}: an image is missing, or came twice.")
    return Run(seconds, json.loads(said)["inputs_per_second"], np.reshape(table["output"].to_pylist(), (count, -1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("--objects", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    checkouts = {"clserve run": Path(__file__).parents[1], "the other checkout": options.checkout}

    server = s3_store.start_server()
    try:
        s3_store.wait_for(server)
        s3_store.put({f"in/{number:06}.jpg": jpeg(number) for number in range(options.objects)})
        (proxy := s3_store.Proxy()).fault = lambda _: time.sleep(LATENCY)
        with tempfile.TemporaryDirectory() as home:
            Path(home, "model.yaml").write_text(MODEL)
            arguments = Path(home), proxy.endpoint, options.objects
            sides = {name: partial(run, folder, *arguments) for name, folder in checkouts.items() if folder}
            report(f"{options.objects:,} objects", compare(sides, options.rounds, limit=1e-5))
    finally:
        server.kill()


if __name__ == "__main__":
    main()
