"""`Pool.submit_async`, with fake workers that the test can pause."""

import asyncio

import numpy as np
import pytest

from clserve import BatchError, Error, InputError, Pool
from tests.support.workload import CONV, assert_right, batch, batches

ROOM = 3


@pytest.fixture
def pool(fake_cluster, monkeypatch):
    monkeypatch.setattr("clserve.workers.service._MAX_SUBMITS_PER_WORKER", ROOM)
    monkeypatch.setattr("clserve.workers.scheduling.dynamic_batching.SMALL_BATCH_BYTES", 0)
    with Pool(1, "cpu") as pool:
        yield pool


async def fill(pool, inputs):
    """Returns a task for each input, once the pool is full and the next one waits for room."""
    tasks = [asyncio.create_task(pool.submit_async(CONV, x)) for x in inputs]
    while not pool._service._limiter._changed._waiters:
        await asyncio.sleep(0.01)
    return tasks


def test_the_loop_runs_while_batches_wait_for_room(pool, fake_cluster):
    inputs = batches(50)

    async def main():
        with fake_cluster.paused(pool.workers):
            tasks = await fill(pool, inputs)
            assert len(pool._service._limiter._admitted) == ROOM
            assert not any(task.done() for task in tasks)
        return await asyncio.gather(*tasks)

    assert_right(asyncio.run(main()), inputs)


def test_cancelled_batches_never_run_and_hold_no_room(pool, fake_cluster):
    inputs, ran = batches(10), []
    fake_cluster.on_run = ran.append

    async def main():
        with fake_cluster.paused(pool.workers):
            tasks = await fill(pool, inputs)
            for task in tasks[4:]:
                task.cancel()
            await asyncio.wait(tasks[4:])
        return await asyncio.gather(*tasks[:4], pool.submit_async(CONV, inputs[0]))

    assert_right(asyncio.run(main()), [*inputs[:4], inputs[0]])
    assert len(ran) == 5


def test_a_batch_that_is_cancelled_while_it_is_submitted_is_cancelled_in_the_pool(pool, fake_cluster):
    async def main():
        with fake_cluster.paused(pool.workers):
            *_, queued, waiting = await fill(pool, batches(ROOM + 1))
            for task in (waiting, queued):  # the second makes room for the first
                task.cancel()
                await asyncio.wait([task])
            await asyncio.wrap_future(pool._service._async_submits.submit(int))
            return len(pool._service._limiter._admitted)

    assert asyncio.run(main()) == ROOM - 1


def test_errors_are_those_of_submit(pool):
    with pytest.raises(InputError, match="layout"):
        asyncio.run(pool.submit_async(CONV, batch(0), layout="CHWN"))
    with pytest.raises(BatchError, match="Batch 0 failed"):
        asyncio.run(pool.submit_async(CONV, np.zeros((1, 5, 8, 8), np.float32)))
    pool.close()
    with pytest.raises(Error, match="closed"):
        asyncio.run(pool.submit_async(CONV, batch(0)))


def test_closing_the_pool_ends_those_that_wait(pool, fake_cluster):
    async def main():
        with fake_cluster.paused(pool.workers):
            tasks = await fill(pool, batches(10))
            await asyncio.to_thread(pool.close, wait=False)
            return await asyncio.gather(*tasks, return_exceptions=True)

    assert [isinstance(error, Error) and "closed" in str(error) for error in asyncio.run(main())] == [True] * 10
