"""A job from shards in S3 to S3, with both hooks, on two nodes, which is killed at seeded moments."""

import tests.support.nodes as nodes  # isort: split

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyarrow import fs

import clserve
from tests.jobs.samples import CONV, assert_results, encoded, pixels, results, shard
from tests.jobs.scenarios.s3_store import KEY, SECRET, Proxy, get, put, start_server, store, wait_for
from tests.support.workload import wait_until

HOME = Path(tempfile.mkdtemp())  # the driver's working folder, from which no node imports
IMAGES = {f"{number // 60:05}.tar/n{number}": pixels(number, 24, 24) for number in range(360)}
FAILING = {"00001.tar/n77": "--preprocess raised", "00004.tar/n250": "--postprocess raised"}
CHANCE = random.Random(16)
HOOKS = f"""
import io, os, pathlib
from PIL import Image, ImageOps

def note(step):
    pathlib.Path({str(HOME)!r}, step + "-on-" + os.environ["NODE"]).touch()

def mirror(row):
    note("read")
    assert row["cls"] != "77"
    return ImageOps.mirror(Image.open(io.BytesIO(row["data"])))

def pool(outputs, row):
    note("written")
    assert row["cls"] != "250"
    return {{"left": outputs["output"][:, :, 0].mean(1), "label": int(row["cls"])}}
"""


def upload_shards():
    """Returns their total size."""
    shards = {}
    for number, (key, image) in enumerate(IMAGES.items()):
        name, _, stem = key.partition("/")
        shards.setdefault(f"in/{name}", {}).update({f"{stem}.png": encoded(image), f"{stem}.cls": str(number)})
    put(files := {name: shard(members) for name, members in shards.items()})
    return sum(map(len, files.values()))


def start(reads=10**6):
    flags = ["--preprocess=hooks.py:mirror", "--postprocess=hooks.py:pool", "--keep-columns=cls", "--batch-size=4"]
    flags += ["--device=cpu", f"--address={head.gcs_address}", "--json"]
    command = [sys.executable, Path(__file__).with_name("small_parts.py"), str(reads), "run", "conv.yaml"]
    return subprocess.Popen([*command, "s3://data/in", "s3://data/out", *flags], cwd=HOME, stdout=-1, stderr=-1)


def names(folder):
    return {file.base_name for file in store.get_file_info(fs.FileSelector(f"data/{folder}", allow_not_found=True))}


def parts():
    return {name for name in names("out") if name.endswith(".parquet")}


def downloaded():
    """The bytes of shards since the last call."""
    sizes, proxy.downloads = [size for path, size in proxy.downloads if path.endswith(".tar")], []
    return sum(sizes)


def check_output():
    done = {key: image for key, image in IMAGES.items() if key not in FAILING}
    right = {
        key: CONV.reference(x[None, :, ::-1].transpose(0, 3, 1, 2) / 255)[0, :, :, 0].mean(1) for key, x in done.items()
    }
    assert_results(results("data/out", "left", filesystem=store), right, 1e-5)
    assert results("data/out", "label", filesystem=store) == {key: int(key.partition("/n")[2]) for key in done}
    failed = [json.loads(line) for line in get("out/_failed.jsonl").splitlines()]
    assert [(each["id"], " ".join(each["error"].split()[:2])) for each in failed] == list(FAILING.items())


def kill(how, is_time):
    with start(reads=20) as job:
        try:
            wait_until(lambda: job.poll() is not None or is_time(), 120)
            time.sleep(CHANCE.uniform(0, 0.05))  # only varies where the signal lands
        finally:
            job.send_signal(how)
        said = job.communicate()[1].decode()
    assert job.returncode == (1 if how == signal.SIGTERM else -how), said


def kill_while_writing(how):
    goal = len(parts()) + CHANCE.randint(3, 6)
    kill(how, lambda: len(parts()) >= goal)


def check_killing_and_resuming(size):
    kill_while_writing(signal.SIGKILL)
    assert size <= downloaded() < 1.02 * size  # for listing the shards, and for the samples that were run
    earlier_runs = names("out/_runs")
    kill(signal.SIGKILL, lambda: names("out/_runs") - earlier_runs)  # as it takes the lease
    kill_while_writing(signal.SIGTERM)
    kill_while_writing(signal.SIGKILL)

    kept, before = len(results("data/out", "label", filesystem=store)), parts()
    downloaded()
    with start() as job:
        printed, said = job.communicate()
    assert job.returncode == 3, said.decode()
    summary = json.loads(printed)
    assert (summary["already_done"], summary["done"]) == (kept, len(IMAGES) - len(FAILING) - kept)
    assert downloaded() < size * (1.05 - kept / len(IMAGES))
    assert before <= parts()
    check_output()
    assert {f"{step}-on-{node}" for step in ("read", "written") for node in "ab"} <= {
        file.name for file in HOME.iterdir()
    }


def check_a_changed_hook_is_refused():
    before = parts()
    (HOME / "hooks.py").write_text(HOOKS.replace("ImageOps.mirror", "ImageOps.flip"))
    with start() as job:
        said = " ".join(job.communicate()[1].decode().split())
    assert (job.returncode, parts()) == (2, before)
    assert "the preprocess function is not the same" in said


server, proxy = start_server(), Proxy()
os.environ["NODE"] = "a"
head = nodes.start_node()
os.environ["NODE"] = "b"
nodes.start_node(head)
os.environ.update(NODE="driver", AWS_ENDPOINT_URL=proxy.endpoint, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
clserve.save(CONV, HOME / "conv.yaml")
(HOME / "hooks.py").write_text(HOOKS)
wait_for(server)
check_killing_and_resuming(upload_shards())
check_a_changed_hook_is_refused()
