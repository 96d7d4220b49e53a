"""`clserve run` loses each process of its Ray in turn, and is then run to its end."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import clserve
from tests.jobs.samples import COPY, failures, photos, results, write
from tests.support.census import other_processes, ray_process
from tests.support.workload import wait_until

SMALL_PARTS = Path(__file__).with_name("small_parts.py")
TEMP = Path(tempfile.gettempdir())
HOME = Path.home()
OUT = HOME / "out"


def start(batch_size):
    """Three runs with batches of 1 cannot finish the inputs between them."""
    arguments = [HOME / "copy.yaml", HOME / "in", OUT, "--batch-size", batch_size, "--device", "cpu", "--json"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, SMALL_PARTS, "900", "run", *arguments], text=True, **pipes)


def parts():
    return set(OUT.glob("*.parquet"))


images = photos(3000)
write(HOME / "in", images)
clserve.save(COPY, HOME / "copy.yaml")
temporary_files = set(TEMP.iterdir())  # of the libraries that were imported
for name, cause in {"raylet": "its raylet", "gcs_server": "its GCS", "head": "its head process"}.items():
    before = parts()
    with start("1") as job:
        wait_until(lambda before=before, job=job: job.poll() is not None or parts() > before)
        ray_process(name, job.pid).kill()
        said = job.communicate()[1]
    assert job.returncode == 1, said
    assert f"The private Ray failed: {cause}" in said, said
    assert "Traceback" not in said, said
    assert failures(OUT) == {}
    assert other_processes() == []
    assert set(TEMP.iterdir()) == temporary_files

with start("200") as job:
    assert json.loads(job.communicate()[0])["already_done"] > 0
assert job.returncode == 0
assert results(OUT).keys() == images.keys()
