import itertools
from collections import namedtuple

import pytest

from clserve.workers.actors.placement import Placement
from clserve.workers.scheduling.autoscaler import LoadSample, ScalingPolicy, reconcile

Handle = namedtuple("Handle", "id placement ready")

A, B, C = (Placement("cpu", node) for node in "abc")


@pytest.fixture
def after():
    """How many workers a pool of 1 to 8 wants after some more seconds of a load."""
    policy, ticks = ScalingPolicy(1, 8), itertools.count()

    def observe(seconds, *, queued=0, busy=0, live=1):
        for tick in itertools.islice(ticks, int(4 * seconds)):
            policy.observe(LoadSample(tick / 4, queued, busy), live)
        return policy.target

    return observe


def test_a_brief_queue_starts_no_worker(after):
    assert [after(0.5, queued=50), after(5), after(0.25, queued=50), after(5)] == [1, 1, 1, 1]


def test_it_grows_by_the_length_of_the_queue_up_to_the_maximum(after):
    assert [after(30, queued=2), after(2, queued=4, live=2), after(2, queued=100, live=4)] == [2, 4, 8]


def test_it_shrinks_late_and_only_to_what_is_in_use(after):
    assert after(2, queued=100) == after(8, busy=3, live=8) == 8
    assert [after(4, busy=3, live=8), after(12, live=3)] == [3, 1]


def test_missing_placements_are_filled():
    assert reconcile([Handle(0, A, True)], [A, A, B], min_workers=1) == ([A, B], [])


def test_of_two_workers_at_one_placement_the_one_still_starting_is_stopped():
    assert reconcile([Handle(0, A, False), Handle(1, A, True)], [A], min_workers=1) == ([], [0])


def test_workers_move_to_a_new_plan_but_the_minimum_stays_meanwhile():
    assert reconcile([Handle(0, A, True), Handle(1, A, True)], [B, C], min_workers=1) == ([B, C], [1])
    assert reconcile([Handle(0, A, True), Handle(1, B, False)], [B, C], min_workers=1) == ([C], [])
    assert reconcile([Handle(0, A, True), Handle(1, B, True)], [B, C], min_workers=1) == ([C], [0])
