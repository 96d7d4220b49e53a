"""The crew's clocks, with members that are only mocks."""

from unittest.mock import Mock

import pytest

from clserve.workers import crew
from clserve.workers.hangs import HangDetector
from clserve.workers.placement import Seat


@pytest.fixture
def clock(monkeypatch):
    clock = Mock(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(crew, "time", clock)
    monkeypatch.setattr("clserve.cluster.clock.time", clock)
    monkeypatch.setattr(
        crew, "Member", lambda slot, seat, _: Mock(slot=slot, seat=seat, worker=None, hangs=None, hired=clock.now)
    )
    return clock


def working(clock, owner, workers):
    """A crew that has run for longer than its `start_timeout`."""
    made = crew.Crew(owner, Mock(start_timeout=120), Mock(call=lambda function: function()), Mock())
    made.start([Seat("cpu")] * workers)
    for member in made.members.values():
        member.worker = Mock(pid=1)
    made._list_workers()
    owner.shortest_timeout.return_value = None
    tick(made, clock, 200)
    return made


def tick(made, clock, seconds):
    for _ in range(seconds):
        clock.now += 1
        made.check_clocks()


def test_a_replacement_has_the_whole_start_timeout_after_the_last_worker_retires(clock):
    made = working(clock, owner := Mock(), 2)
    made.lose(made.members[1], OSError())
    made.dismiss(made.members[0])
    tick(made, clock, 119)
    assert not owner.no_workers.called
    tick(made, clock, 2)
    assert owner.no_workers.called


def test_a_pause_of_the_driver_is_not_a_workers_silence(clock):
    made = working(clock, owner := Mock(), 1)
    owner.shortest_timeout.return_value = 1, clock.now
    made.members[0].hangs = HangDetector("Worker 0", True, Mock(), made._awake.now)
    clock.now += 10_000
    tick(made, clock, 5)
    assert not owner.worker_lost.called
    tick(made, clock, 5)
    assert owner.worker_lost.called
