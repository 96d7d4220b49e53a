"""The actor pool's timeouts, with mock workers and a mock clock."""

from unittest.mock import Mock

import pytest

from clserve.workers.actors import actor_pool
from clserve.workers.actors.hang_detector import HangDetector
from clserve.workers.actors.placement import Placement


@pytest.fixture
def clock(monkeypatch):
    def handle(worker_id, placement, _):
        return Mock(id=worker_id, placement=placement, ready=False, created_at=clock.now)

    clock = Mock(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(actor_pool, "time", clock)
    monkeypatch.setattr("clserve.cluster.activity.time", clock)
    monkeypatch.setattr(actor_pool, "WorkerHandle", handle)
    return clock


def running_pool(clock, owner, workers):
    """An actor pool that has run for longer than its `start_timeout`."""
    actors = actor_pool.ActorPool(owner, Mock(start_timeout=120), Mock(call=lambda function: function()), Mock())
    actors.start([Placement("cpu")] * workers)
    for handle in actors.handles.values():
        handle.worker, handle.ready = Mock(pid=1), True
        handle.hang_detector.check.return_value = None
    actors._list_workers()
    owner.shortest_timeout.return_value = None
    tick(actors, clock, 200)
    return actors


def tick(actors, clock, seconds):
    for _ in range(seconds):
        clock.now += 1
        actors.check_timeouts()


def test_a_replacement_has_the_whole_start_timeout_after_the_last_worker_stops(clock):
    actors = running_pool(clock, owner := Mock(), 2)
    actors.replace_dead(actors.handles[1], OSError())
    actors.stop(actors.handles[0])
    tick(actors, clock, 119)
    assert not owner.fail_pool.called
    tick(actors, clock, 2)
    assert owner.fail_pool.called


def test_a_pause_of_the_driver_does_not_count_against_a_worker(clock):
    actors = running_pool(clock, owner := Mock(), 1)
    owner.shortest_timeout.return_value = 1, clock.now
    actors.handles[0].hang_detector = HangDetector("Worker 0", True, Mock(), actors._clock.now)
    clock.now += 10_000
    tick(actors, clock, 5)
    assert not owner.on_worker_lost.called
    tick(actors, clock, 5)
    assert owner.on_worker_lost.called
