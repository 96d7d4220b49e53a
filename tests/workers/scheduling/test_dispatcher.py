from collections import Counter

import pytest

from clserve.workers.scheduling import dynamic_batching
from clserve.workers.scheduling.dispatcher import Dispatcher
from clserve.workers.scheduling.fair_queue import QueueEntry


def dispatcher_with(workers, max_in_flight=2, max_retries=2):
    dispatcher = Dispatcher(max_retries)
    for worker_id in range(workers):
        dispatcher.add_worker(worker_id, max_in_flight)
    return dispatcher


def add(dispatcher, count, caller="a", **traits):
    entries = [QueueEntry(caller=caller, rows=1, **traits) for _ in range(count)]
    for entry in entries:
        dispatcher.add(entry)
    return entries


def assign_all(dispatcher):
    return [(merged.worker_id, *merged.entries) for merged in iter(dispatcher.assign, None)]


def finish_oldest(dispatcher, worker_id):
    dispatcher.finish(dispatcher.in_flight(worker_id)[0])


def record_latency(dispatcher, seconds, **traits):
    """Each worker in turn runs one row, and takes its element of `seconds`."""
    for taken in seconds:
        add(dispatcher, 1, **traits)
        dispatcher.finish(dispatcher.assign(), taken)


def test_the_least_loaded_worker_is_served_first_up_to_its_limit():
    dispatcher = dispatcher_with(2)
    entries = add(dispatcher, 5)
    assert assign_all(dispatcher) == list(zip([0, 1, 0, 1], entries, strict=False))
    assert (dispatcher.queued, dispatcher.busy) == (1, 2)


def test_a_fast_worker_gets_more_work():
    dispatcher = dispatcher_with(2)
    add(dispatcher, 100)
    served = Counter()
    for tick in range(60):
        served.update(worker_id for worker_id, _ in assign_all(dispatcher))
        for worker_id in (0, 1) if tick % 4 == 0 else (0,):
            finish_oldest(dispatcher, worker_id)
    assert served[0] > 3 * served[1]


def test_callers_take_turns():
    dispatcher = dispatcher_with(1, max_in_flight=4)
    add(dispatcher, 50, "long")
    add(dispatcher, 2, "short")
    assert [entry.caller for _, entry in assign_all(dispatcher)] == ["long", "short", "long", "short"]


def test_only_a_queued_entry_can_be_withdrawn():
    dispatcher = dispatcher_with(1, max_in_flight=1)
    running, waiting = add(dispatcher, 2)
    assign_all(dispatcher)
    assert (dispatcher.withdraw(running), dispatcher.withdraw(waiting)) == (False, True)
    assert dispatcher.queued == 0


def test_a_known_culprit_costs_its_neighbour_nothing():
    dispatcher = dispatcher_with(1, max_retries=0)
    culprit, neighbour = add(dispatcher, 2)
    assign_all(dispatcher)
    decision = dispatcher.remove_worker(0, culprit)
    assert (decision.failed, decision.retried) == ([culprit], [neighbour])
    assert (neighbour.failures, neighbour.isolated) == (0, False)


def test_a_worker_drains_for_a_suspect_while_the_others_carry_on():
    dispatcher = dispatcher_with(3)
    add(dispatcher, 20)
    assign_all(dispatcher)
    suspect = dispatcher.remove_worker(2).retried[0]
    for worker_id in (0, 1):
        finish_oldest(dispatcher, worker_id)
    assert [worker_id for worker_id, _ in assign_all(dispatcher)] == [1]
    finish_oldest(dispatcher, 0)
    assert assign_all(dispatcher) == [(0, suspect)]


def test_a_draining_worker_finishes_what_it_has_and_gets_no_more():
    dispatcher = dispatcher_with(1)
    add(dispatcher, 1)
    merged = dispatcher.assign()
    add(dispatcher, 1)
    assert (dispatcher.drain_worker(0), dispatcher.assign()) == (False, None)
    dispatcher.finish(merged)
    assert (dispatcher.assign(), dispatcher.drain_worker(0)) == (None, True)


def test_batches_with_one_merge_key_merge_across_callers():
    dispatcher = dispatcher_with(1, max_in_flight=3)
    first, other, plain, second = (
        add(dispatcher, 1, c, merge_key=k)[0] for c, k in zip("aaab", (1, 2, None, 1), strict=True)
    )
    assert assign_all(dispatcher) == [(0, first, second), (0, other), (0, plain)]


def test_merging_leaves_no_worker_idle():
    dispatcher = dispatcher_with(3)
    add(dispatcher, 3, merge_key=1)
    assert [worker_id for worker_id, _ in assign_all(dispatcher)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("latency", "traits", "count"),
    [
        ([], {}, 4),
        ([], {"timeout": 100}, 1),
        ([1e-6], {}, dynamic_batching.MAX_BATCHES),
        ([1e-6], {"nbytes": dynamic_batching.MAX_BYTES // 5}, 5),
        ([dynamic_batching.MAX_SECONDS / 7.5], {}, 7),
        ([1e-3], {"timeout": 0.01}, 2),
        ([10], {}, 1),
    ],
    ids=["no estimate", "no estimate and a timeout", "count", "bytes", "time", "timeout", "slow"],
)
def test_a_merged_batch_is_bounded(latency, traits, count):
    dispatcher = dispatcher_with(1)
    record_latency(dispatcher, latency, merge_key=1, **traits)
    add(dispatcher, 200, merge_key=1, **traits)
    assert len(dispatcher.assign().entries) == count


def test_a_slow_worker_is_given_smaller_batches():
    dispatcher = dispatcher_with(2, max_in_flight=1)
    record_latency(dispatcher, [dynamic_batching.MAX_SECONDS / 2.5, dynamic_batching.MAX_SECONDS / 20.5], merge_key=1)
    add(dispatcher, 200, merge_key=1)
    assert [len(entries) for _, *entries in assign_all(dispatcher)] == [2, 20]


def test_a_merged_batch_that_fails_is_run_again_in_parts_at_no_cost_to_them():
    dispatcher = dispatcher_with(1, max_retries=0)
    first, second = add(dispatcher, 2, merge_key=1)
    dispatcher.finish(merged := dispatcher.assign())
    assert dispatcher.retry(merged.entries).retried == [first, second]
    assert assign_all(dispatcher) == [(0, first), (0, second)]
    assert first.failures == second.failures == 0


def test_a_suspect_waits_for_a_worker_that_has_outlived_the_loss():
    dispatcher = dispatcher_with(5)
    (entry,) = add(dispatcher, 1)
    assert assign_all(dispatcher) == [(0, entry)]
    for worker_id in range(3):  # a node's workers, whose deaths become known one by one
        assert dispatcher.remove_worker(worker_id).failed == []
        dispatcher.mark_all_unconfirmed()
        assert assign_all(dispatcher) == []
    dispatcher.confirm_alive(4)
    assert (assign_all(dispatcher), entry.failures) == ([(4, entry)], 1)
