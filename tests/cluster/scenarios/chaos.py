"""1,000 batches on two nodes, while workers and then a node are killed. `CHAOS_SEED` picks other moments."""

import tests.support.nodes as nodes  # isort: split

import os
import random
import signal

from clserve import Pool
from tests.support.scraping import Scrape
from tests.support.workload import CONV, assert_right, batch, wait_until

BATCHES = 1000
KILLS = 4

chance = random.Random(int(os.environ.get("CHAOS_SEED", 0)))
# Inline or through the object store, merged or not.
inputs = [batch(seed, chance.randint(1, 3), chance.choice([8, 8, 8, 48])) for seed in range(BATCHES)]
# Far enough apart that no batch is hit on each of its tries.
moments = [start + chance.randrange(100) for start in range(50, 850, 800 // (KILLS + 1))]
node_moment = chance.choice(moments[1:-1])

head = nodes.start_node()
second = nodes.start_node(head)
with Pool(device="cpu", address=head.gcs_address, metrics_port=0) as pool:
    assert {worker.node for worker in pool.workers} == {head.node_id, second.node_id}
    results, killed = [], set()
    for result in pool.imap(CONV, inputs):
        results.append(result)
        if len(results) in moments:
            wait_until(lambda: {worker.pid for worker in pool.workers} - killed, 120)
            alive = [worker for worker in pool.workers if worker.pid not in killed]
            if len(results) == node_moment:
                killed.update(worker.pid for worker in alive if worker.node == second.node_id)
                nodes.kill_node(second)
            else:
                killed.add(victim := chance.choice(alive).pid)
                os.kill(victim, signal.SIGKILL)
    assert_right(results, inputs)

    wait_until(lambda: [w.node for w in pool.workers if w.pid not in killed] == [head.node_id] * 2, 120)
    scrape = Scrape(pool.metrics_url)
    assert scrape.total("clserve_batches_total") == scrape.total("clserve_batches_total", status="ok") == BATCHES
    assert scrape.total("clserve_items_total") == sum(map(len, inputs))
    assert scrape.total("clserve_worker_restarts_total", reason="died") >= len(killed) >= KILLS
    assert scrape.total("clserve_batch_retries_total") > 0
