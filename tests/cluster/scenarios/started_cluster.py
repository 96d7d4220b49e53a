"""A cluster from `ray start`, with a second node, which only the scenario's own namespace can reach."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

from clserve import DeviceError, Error, InputError, Pool
from tests.support.workload import CONV, assert_right, batches, wait_until

ADDRESS = "127.0.0.1:6399"
HEAD = ["start", "--head", "--port=6399", "--include-dashboard=false", "--num-cpus=1", "--num-gpus=0"]
# As `ray.cluster_utils` adds one: `ray start` makes no second node of a cluster that keeps to loopback.
SECOND_NODE = f"""
from ray._private.node import Node
from ray._private.parameter import RayParams

from clserve.cluster.ray_internals import trim_raylet_command

trim_raylet_command()  # starts sooner without an agent
settings = RayParams(gcs_address={ADDRESS!r}, node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0)
Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""


def run_ray(*arguments):
    # Without these, and the file below, Ray would probe cloud metadata and report usage.
    local_only = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryFile("w+") as log:  # not a pipe, which the daemons would hold open
        done = subprocess.run([sys.executable, *arguments], env=os.environ | local_only, stdout=log, stderr=log)
        log.seek(0)
        assert done.returncode == 0, log.read()


def check():
    with pytest.raises(Error, match="Cannot join"):
        Pool(address=ADDRESS)

    import ray

    run_ray("-m", "ray.scripts.scripts", *HEAD)
    with mock.patch.dict(os.environ, RAY_ADDRESS="127.0.0.1:1"), pytest.raises(Error, match=r"at 127\.0\.0\.1:1:"):
        Pool()
    with mock.patch.dict(os.environ):
        del os.environ["RAY_AUTH_TOKEN"]
        with pytest.raises(Error, match="needs its token"):
            Pool()
    with Pool() as pool:
        assert ray.get_runtime_context().gcs_address == ADDRESS
        with pytest.raises(InputError, match="conflicts"):
            Pool(address="local")
        if pool.workers[0].device.kind == "cpu":
            with pytest.raises(DeviceError, match="waiting for 1 GPU"):
                Pool(device="gpu", address="localhost:6399", start_timeout=5)
    assert not ray.is_initialized()

    with Pool(1, "cpu", address="local"):
        assert ray.get_runtime_context().gcs_address != ADDRESS

    # The cluster has outlived its pools, and the user's own connection outlives them too.
    run_ray("-c", SECOND_NODE)
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init(ADDRESS)
    with Pool(device="cpu") as pool:
        check_losing_a_node(pool, here=ray.get_runtime_context().get_node_id())
    assert ray.is_initialized()

    with Pool(1, "cpu") as pool:
        ray.shutdown()
        ray.init(ADDRESS)
        with pytest.raises(Error, match="shut down"):
            pool.map(CONV, batches(1))


def check_losing_a_node(pool, here):
    assert len(pool.workers) == len({worker.node for worker in pool.workers}) == 2
    (remote,) = (worker for worker in pool.workers if worker.node != here)
    raylet = psutil.Process(remote.pid).parent()
    inputs, results = batches(60, size=96), []
    for result in pool.imap(CONV, inputs):
        results.append(result)
        if len(results) == 20:
            raylet.kill()
    assert_right(results, inputs)
    wait_until(lambda: [worker.node for worker in pool.workers] == [here, here])


os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(16))
os.environ.update(RAY_health_check_period_ms="500", RAY_health_check_initial_delay_ms="0")
check()
