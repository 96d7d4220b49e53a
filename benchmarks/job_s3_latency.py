"""`clserve run` over small JPEGs in a local S3 server that answers each request 50 ms late.

    python -m benchmarks.job_s3_latency [CHECKOUT]

It needs SeaweedFS's `weed`, on its usual ports. With the folder of another checkout, it compares the two.
"""

import argparse
import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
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


class Relay(asyncio.Protocol):
    """One direction of a connection. It parses no HTTP, so that it leaves the cores to the job and the server."""

    def __init__(self, other: asyncio.Future | None = None) -> None:
        self._other, self._own = other, asyncio.get_running_loop().create_future()
        self._delay = 0 if other else LATENCY

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._own.set_result(transport)
        if not self._other:
            connecting = asyncio.get_running_loop().create_connection(
                lambda: Relay(self._own), "127.0.0.1", s3_store.PORT
            )
            self._other = asyncio.ensure_future(_first(connecting))

    def data_received(self, data: bytes) -> None:
        asyncio.get_running_loop().call_later(self._delay, self._with_other, lambda other: other.write(data))

    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(LATENCY, self._with_other, lambda other: other.close())

    def _with_other(self, action: Callable[[asyncio.Transport], None]) -> None:
        self._other.add_done_callback(lambda other: action(other.result()))


async def _first(pair: Awaitable[tuple]) -> object:
    return (await pair)[0]


def start_relay() -> str:
    """Returns its endpoint."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(loop.create_server(Relay, "127.0.0.1", 0, backlog=4096))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def run(checkout: Path, home: Path, endpoint: str, count: int, readers: int | None) -> Run:
    shutil.rmtree(home / "out", ignore_errors=True)
    command = [sys.executable, "-m", "clserve", "run", "model.yaml", "s3://data/in", "out", "--address=local", "--json"]
    command += [f"--readers={readers}"] * bool(readers)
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
    parser.add_argument("--objects", type=int, default=6000)
    parser.add_argument("--readers", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    checkouts = {"clserve run": Path(__file__).parents[1], "the other checkout": options.checkout}

    server = s3_store.start_server()
    try:
        s3_store.wait_for(server)
        s3_store.put({f"in/{number:06}.jpg": jpeg(number) for number in range(options.objects)})
        with tempfile.TemporaryDirectory() as home:
            Path(home, "model.yaml").write_text(MODEL)
            arguments = Path(home), start_relay(), options.objects, options.readers
            sides = {name: partial(run, folder, *arguments) for name, folder in checkouts.items() if folder}
            report(f"{options.objects:,} objects", compare(sides, options.rounds, limit=1e-5))
    finally:
        server.kill()


if __name__ == "__main__":
    main()
