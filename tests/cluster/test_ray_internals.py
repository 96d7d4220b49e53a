import os
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import ray

from clserve.cluster import ray_internals
from clserve.cluster.health import outward_listeners
from clserve.errors import ClusterError

ROOT = Path(__file__).parents[2]
PRIVATE_USE = re.compile(r"\bray(\.\w+)*\.(_(?!_)|experimental)|from ray\S* import .*\b_|_spill_on|_system_config\b=")
TESTED = f"tested with Ray {ray_internals.OLDEST_TESTED} to {ray_internals.NEWEST_TESTED}"


def test_one_module_names_rays_private_api():
    users = [path.name for path in (ROOT / "clserve").rglob("*.py") if PRIVATE_USE.search(path.read_text())]
    assert users == ["ray_internals.py"]


def test_the_tested_versions_are_those_that_are_required_and_documented():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"ray>={ray_internals.OLDEST_TESTED}" in needs
    assert TESTED in (ROOT / "docs" / "pool.md").read_text()


def test_a_missing_convenience_is_skipped(monkeypatch):
    monkeypatch.delattr("ray._private.utils.set_sigterm_handler")
    monkeypatch.delattr("ray._private.worker.listen_error_messages")
    monkeypatch.delattr("ray._private.state.available_resources_per_node")
    monkeypatch.delattr("ray._private.node.Node.plasma_store_socket_name")
    monkeypatch.delattr("ray.experimental.get_local_object_locations")
    with ray_internals.init_patches(loopback=True, private=True), ray_internals.rerouted_store(str):
        assert ray._private.ray_constants.ENABLE_RAY_CLUSTER is False
    assert not hasattr(ray._private.utils, "set_sigterm_handler")
    assert ray_internals.free_gpus() is None
    assert ray_internals.object_location(object()) == {}


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.node.Node.start_api_server",
        "ray._private.services.start_ray_process",
        "ray._raylet.AuthenticationTokenLoader",
        "ray._raylet.persist_port",
    ],
)
def test_without_a_name_that_keeps_ray_local_nothing_starts(name, monkeypatch, tmp_path):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr("ray._private.node.Node.__init__", lambda *_, **__: pytest.fail("a node was started"))
    monkeypatch.delattr(name)
    with pytest.raises(ClusterError, match=f"has no {name}.*{TESTED}"):
        ray_internals.start_node(tmp_path, 0)


@pytest.mark.skipif(not hasattr(socket, "SO_BINDTODEVICE") or os.name != "posix", reason="needs Linux")
@pytest.mark.parametrize(("host", "outward"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_a_descendant_that_listens_beyond_loopback_is_found(host, outward):
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")  # so that no other host can reach it
        server.bind((host, 0))
        server.listen()
        holder = [sys.executable, "-c", "open(0).read()"]
        with subprocess.Popen(holder, stdin=subprocess.PIPE, pass_fds=[server.fileno()]):
            assert (f"{host}:{server.getsockname()[1]}" in outward_listeners()) == outward
