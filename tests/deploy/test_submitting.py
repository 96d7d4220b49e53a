"""Ray's real launcher and job server, with the files in deploy/. One cluster of two machines serves every test."""

import importlib.util
import json
import os
import shutil

import numpy as np
import pyarrow.parquet
import pytest

from tests.deploy.machines import HEAD, SSHD, WORKER
from tests.deploy.workload import BATCHES, MODEL, PHOTOS
from tests.support.confined import run_confined
from tests.support.needs import require

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    require(os.geteuid() == 0, "needs root, for sshd")
    require(SSHD, "needs sshd")
    for program in ("ssh", "ssh-keygen", "rsync", "mount", "uptime", "prometheus"):
        require(shutil.which(program), f"needs {program}")
    require(shutil.which("pushgateway") or shutil.which("prometheus-pushgateway"), "needs pushgateway")
    require(all(map(importlib.util.find_spec, ["aiohttp", "hatchling"])), "needs ray[default] and hatchling")
    home = tmp_path_factory.mktemp("laptop")
    run_confined("tests.deploy.submitting", home)
    return home


@pytest.fixture(scope="module")
def seen(laptop):
    return json.loads((laptop / "seen.json").read_text()) | json.loads((laptop / "head" / "pool.json").read_text())


def assert_close(result, expected):
    assert result.shape == expected.shape
    assert np.linalg.norm(result - expected) <= 1e-5 * np.linalg.norm(expected)


def test_a_bare_pool_runs_on_the_nodes_of_the_cluster(laptop, seen):
    assert seen["ray"] == f"{HEAD}:6379"
    assert seen["workers"] == [HEAD, WORKER]
    assert_close(np.load(laptop / "head" / "pool.npy"), np.stack([MODEL.reference(batch) for batch in BATCHES]))


def test_each_node_installs_the_wheel(laptop, seen):
    assert "/.clserve-node/env/" in seen["clserve"]
    head, worker = (laptop / node / ".clserve-node" for node in ("head", "worker"))
    assert len(list(worker.glob("env/lib/*/site-packages/clserve/__init__.py"))) == 1
    assert "\nray==" in (head / "versions.txt").read_text()
    assert (worker / "versions.txt").read_text() == (head / "versions.txt").read_text()


@pytest.mark.parametrize("folder", ["by-submit", "by-job-submit"])
def test_a_submitted_job_writes_the_right_output(laptop, folder):
    table = pyarrow.parquet.read_table(laptop / "head" / folder).to_pydict()
    assert sorted(table["id"]) == sorted(PHOTOS)
    crops = np.stack([PHOTOS[name][16:240, 16:240] for name in table["id"]])
    pixels = (crops / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_close(np.array(table["output"]), MODEL.reference(pixels.transpose(0, 3, 1, 2)))


def test_prometheus_scrapes_one_job_and_gets_the_totals_that_the_other_pushes(seen):
    assert {labels["state"] for labels in seen["scraped"]} == {"starting", "idle", "busy"}
    assert seen["pushed items"] == len(PHOTOS)


def test_the_job_server_answers_only_to_the_token(seen):
    assert seen["without a token"] == 401
    assert seen["with a wrong token"] == 403
    assert seen["with the token"] == ["SUCCEEDED"]


def test_usage_statistics_are_off(seen):
    assert seen["statistics"]["usageStatsEnabled"] is False
