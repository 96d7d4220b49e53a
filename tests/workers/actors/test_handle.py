import pytest
import ray

from clserve.workers.actors.handle import scheduling_strategy
from clserve.workers.actors.placement import Placement

NODE = "ab" * 28


@pytest.mark.parametrize(("failed_starts", "alive", "may_move"), [(0, True, False), (1, True, False), (1, False, True)])
def test_a_worker_that_reserves_nothing_is_pinned_while_its_node_lives(monkeypatch, failed_starts, alive, may_move):
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeID": NODE, "Alive": alive}])
    strategy = scheduling_strategy(Placement("cpu", NODE), failed_starts)
    assert (strategy.node_id, strategy.soft) == (NODE, may_move)
