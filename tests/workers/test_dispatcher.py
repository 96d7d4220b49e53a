from collections import Counter

import pytest

from clserve.workers import merging
from clserve.workers.backlog import Ticket
from clserve.workers.dispatcher import Dispatcher


def dispatcher_with(slots, depth=2, max_retries=2):
    dispatcher = Dispatcher(max_retries)
    for slot in range(slots):
        dispatcher.open_slot(slot, depth)
    return dispatcher


def add(dispatcher, count, caller="a", **traits):
    tickets = [Ticket(caller=caller, rows=1, **traits) for _ in range(count)]
    for ticket in tickets:
        dispatcher.add(ticket)
    return tickets


def assign_all(dispatcher):
    return [(bundle.slot, *bundle.tickets) for bundle in iter(dispatcher.assign, None)]


def finish_oldest(dispatcher, slot):
    dispatcher.finish(dispatcher.bundles(slot)[0])


def learn_pace(dispatcher, seconds, **traits):
    """Each worker in turn runs one row, and takes its entry of `seconds`."""
    for taken in seconds:
        add(dispatcher, 1, **traits)
        dispatcher.finish(dispatcher.assign(), taken)


def test_the_least_loaded_worker_is_served_first_up_to_its_depth():
    dispatcher = dispatcher_with(2)
    tickets = add(dispatcher, 5)
    assert assign_all(dispatcher) == list(zip([0, 1, 0, 1], tickets, strict=False))
    assert (dispatcher.queued, dispatcher.busy) == (1, 2)


def test_a_fast_worker_gets_more_work():
    dispatcher = dispatcher_with(2)
    add(dispatcher, 100)
    served = Counter()
    for tick in range(60):
        served.update(slot for slot, _ in assign_all(dispatcher))
        for slot in (0, 1) if tick % 4 == 0 else (0,):
            finish_oldest(dispatcher, slot)
    assert served[0] > 3 * served[1]


def test_callers_take_turns():
    dispatcher = dispatcher_with(1, depth=4)
    add(dispatcher, 50, "long")
    add(dispatcher, 2, "short")
    assert [ticket.caller for _, ticket in assign_all(dispatcher)] == ["long", "short", "long", "short"]


def test_only_a_waiting_ticket_can_be_withdrawn():
    dispatcher = dispatcher_with(1, depth=1)
    running, waiting = add(dispatcher, 2)
    assign_all(dispatcher)
    assert (dispatcher.withdraw(running), dispatcher.withdraw(waiting)) == (False, True)
    assert dispatcher.queued == 0


def test_a_known_culprit_costs_its_neighbour_nothing():
    dispatcher = dispatcher_with(1, max_retries=0)
    culprit, neighbour = add(dispatcher, 2)
    assign_all(dispatcher)
    verdict = dispatcher.lose_slot(0, culprit)
    assert (verdict.given_up, verdict.retried) == ([culprit], [neighbour])
    assert (neighbour.failures, neighbour.alone) == (0, False)


def test_a_worker_drains_for_a_suspect_while_the_others_carry_on():
    dispatcher = dispatcher_with(3)
    add(dispatcher, 20)
    assign_all(dispatcher)
    suspect = dispatcher.lose_slot(2).retried[0]
    for slot in (0, 1):
        finish_oldest(dispatcher, slot)
    assert [slot for slot, _ in assign_all(dispatcher)] == [1]
    finish_oldest(dispatcher, 0)
    assert assign_all(dispatcher) == [(0, suspect)]


def test_a_retiring_worker_finishes_what_it_has_and_gets_no_more():
    dispatcher = dispatcher_with(1)
    add(dispatcher, 1)
    bundle = dispatcher.assign()
    add(dispatcher, 1)
    assert (dispatcher.retire_slot(0), dispatcher.assign()) == (False, None)
    dispatcher.finish(bundle)
    assert (dispatcher.assign(), dispatcher.retire_slot(0)) == (None, True)


def test_batches_of_one_kind_merge_across_callers():
    dispatcher = dispatcher_with(1, depth=3)
    first, other, plain, second = (
        add(dispatcher, 1, c, kind=k)[0] for c, k in zip("aaab", (1, 2, None, 1), strict=True)
    )
    assert assign_all(dispatcher) == [(0, first, second), (0, other), (0, plain)]


def test_merging_leaves_no_worker_idle():
    dispatcher = dispatcher_with(3)
    add(dispatcher, 3, kind=1)
    assert [slot for slot, _ in assign_all(dispatcher)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("pace", "traits", "merged"),
    [
        ([], {}, 4),
        ([], {"timeout": 100}, 1),
        ([1e-6], {}, merging.MAX_BATCHES),
        ([1e-6], {"size": merging.MAX_BYTES // 5}, 5),
        ([merging.MAX_SECONDS / 7.5], {}, 7),
        ([1e-3], {"timeout": 0.01}, 2),
        ([10], {}, 1),
    ],
    ids=["unknown pace", "unknown pace and a timeout", "count", "bytes", "time", "timeout", "slow"],
)
def test_a_merged_launch_is_bounded(pace, traits, merged):
    dispatcher = dispatcher_with(1)
    learn_pace(dispatcher, pace, kind=1, **traits)
    add(dispatcher, 200, kind=1, **traits)
    assert len(dispatcher.assign().tickets) == merged


def test_a_slow_worker_is_given_smaller_launches():
    dispatcher = dispatcher_with(2, depth=1)
    learn_pace(dispatcher, [merging.MAX_SECONDS / 2.5, merging.MAX_SECONDS / 20.5], kind=1)
    add(dispatcher, 200, kind=1)
    assert [len(tickets) for _, *tickets in assign_all(dispatcher)] == [2, 20]


def test_a_merged_launch_that_fails_is_run_again_in_parts_at_no_cost_to_them():
    dispatcher = dispatcher_with(1, max_retries=0)
    first, second = add(dispatcher, 2, kind=1)
    dispatcher.finish(bundle := dispatcher.assign())
    assert dispatcher.retry(bundle.tickets).retried == [first, second]
    assert assign_all(dispatcher) == [(0, first), (0, second)]
    assert first.failures == second.failures == 0


def test_a_suspect_waits_for_a_worker_that_has_outlived_the_loss():
    dispatcher = dispatcher_with(5)
    (ticket,) = add(dispatcher, 1)
    assert assign_all(dispatcher) == [(0, ticket)]
    for slot in range(3):  # a node's workers, whose deaths become known one by one
        assert dispatcher.lose_slot(slot).given_up == []
        dispatcher.doubt_all()
        assert assign_all(dispatcher) == []
    dispatcher.vouch(4)
    assert (assign_all(dispatcher), ticket.failures) == ([(4, ticket)], 1)
