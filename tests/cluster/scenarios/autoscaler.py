"""Ray's own autoscaler, with the provider that Ray has for tests, which starts its nodes on this machine."""

import tests.support.nodes as nodes  # isort: split

import concurrent.futures
import contextlib
import itertools
import json
import os
import tempfile
import threading
from pathlib import Path

import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from clserve import Pool
from clserve.workers.scheduling import autoscaler
from tests.support.holding import device_slower
from tests.support.workload import CONV, assert_right, batches, wait_until

NODE = {"resources": {"CPU": 1, "object_store_memory": 100 << 20}, "node_config": {}}
CONFIG = {
    "cluster_name": "fake",
    "max_workers": 1,
    "idle_timeout_minutes": 0.05,
    "provider": {
        "type": "external",  # Ray's wheel lacks the defaults of the type "fake_multinode"
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
    },
    "available_node_types": {"ray.head.default": NODE | {"max_workers": 0}, "cpu": NODE | {"max_workers": 1}},
    "head_node_type": "ray.head.default",
    "auth": {},
    "docker": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "upscaling_speed": 1.0,
    **{f"{step}_commands": [] for step in ("initialization", "setup", "head_setup", "worker_setup")},
    **{f"{step}_start_ray_commands": [] for step in ("head", "worker")},
}

config = Path(tempfile.gettempdir(), "autoscaler.json")
config.write_text(json.dumps(CONFIG))
os.environ.update(AUTOSCALER_UPDATE_INTERVAL_S="1", RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1")
as_head = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
# The autoscaler never recovers from finding a head of no type, as it does if the head is up before its first look.
os.environ.update(as_head, RAY_NODE_TYPE_NAME="ray.head.default")
head = nodes.start_node(no_monitor=False, autoscaling_config=str(config), gcs_server_port=6379)


def live_nodes():
    return sum(node["Alive"] for node in ray.nodes())


@contextlib.contextmanager
def steady_queue(pool):
    """Keeps batches waiting at little cost in CPU, and checks each result."""
    done = threading.Event()

    def feed(slower):
        for result in pool.imap(CONV, itertools.takewhile(lambda _: not done.is_set(), itertools.repeat(slower))):
            assert_right([result], batches(1))

    with concurrent.futures.ThreadPoolExecutor(1) as other_thread, device_slower() as slower:
        feeding = other_thread.submit(feed, slower)
        try:
            yield
        finally:
            done.set()
    feeding.result()


with Pool((1, 2), "cpu", address=head.gcs_address) as pool:
    assert (len(pool.workers), live_nodes()) == (1, 1)
    inputs = batches(8)
    with steady_queue(pool):
        wait_until(lambda: len({worker.node for worker in pool.workers}) == 2, 150)
    assert_right(pool.map(CONV, inputs), inputs)
    autoscaler.SHRINK_AFTER_SECONDS = 0.5
    wait_until(lambda: (len(pool.workers), live_nodes()) == (1, 1))
    assert_right(pool.map(CONV, inputs), inputs)
