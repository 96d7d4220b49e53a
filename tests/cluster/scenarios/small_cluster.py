"""One joined node, with a small object store and two GPUs that only `--num-gpus` declares."""

import tests.support.nodes as nodes  # isort: split

import concurrent.futures
import itertools
import logging
import subprocess
import sys
from logging.handlers import BufferingHandler

import numpy as np
import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from clserve import Pool, ops
from clserve.workers.actors import actor_pool
from clserve.workers.scheduling import autoscaler
from tests.support.holding import held_batch
from tests.support.workload import CONV, assert_right, batches, wait_until

DRIVER = """
import sys
from clserve import Pool

pool = Pool(1, "cpu", address=sys.argv[1])
print(pool.workers[0].pid, flush=True)
sys.stdin.read()
"""


def check_that_a_killed_driver_takes_its_workers_along(address):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER, address], **pipes) as driver:
        worker = int(driver.stdout.readline())
        driver.kill()
    wait_until(lambda: not psutil.pid_exists(worker))


def check_that_nothing_spills(pool):
    """Four endless streams at once, whose batches and results are each a twentieth of the store."""
    pad, x = ops.Pad(pads=1), np.ones((10, 1, 512, 512), np.float32)

    def drain(wrap):
        results = pool.imap(pad, map(wrap, itertools.repeat(x)))
        return [result.sum(dtype=np.float64) for result in itertools.islice(results, 10)]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(drain, [np.asarray, np.asarray, ray.put, ray.put])) == [[x.size] * 10] * 4
    store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    assert (store.spilled_objects_total, store.object_store_bytes_fallback) == (0, 0)
    assert store.object_store_bytes_avail == 200 << 20


def check_growth_over_gpus():
    logging.getLogger("clserve").addHandler(log := BufferingHandler(1000))
    actor_pool._GPU_WARNING_SECONDS = 0.5
    with Pool((1, 3)) as pool:
        with held_batch() as held:
            futures = [pool.submit(CONV, held) for _ in range(16)]
            wait_until(lambda: len(pool.workers) == 2)
            given = {worker.device.name: worker.device.address for worker in pool.workers}
            assert given == {"Radeon 0": "Ray gave 0", "Radeon 1": "Ray gave 1"}
            # The third worker stays pending, which Ray's autoscaler would see as demand.
            wait_until(lambda: waiting_actors() == 1)
            wait_until(lambda: any("GPU from Ray" in record.getMessage() for record in log.buffer))
        assert_right([future.result(60) for future in futures], batches(1) * 16)
        autoscaler.SHRINK_AFTER_SECONDS = 0.5
        wait_until(lambda: (len(pool.workers), waiting_actors(), ray.available_resources().get("GPU")) == (1, 0, 1))
        check_that_nothing_spills(pool)


def waiting_actors():
    return sum(actor["State"] == "PENDING_CREATION" for actor in ray._private.state.actors().values())


head = nodes.start_node(num_gpus=2)
check_that_a_killed_driver_takes_its_workers_along(head.gcs_address)
ray.init(head.gcs_address, runtime_env={"worker_process_setup_hook": "tests.cluster.scenarios.fake_amd.install"})
check_growth_over_gpus()
