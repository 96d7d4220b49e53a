import numpy as np

from clserve import ops
from clserve.workers.recent import Recent
from tests.jobs.samples import CONV


def made(cache, sizes):
    """The keys whose values had to be made, of those asked for in turn."""
    keys = []
    for key, size in sizes:
        cache.get(key, lambda key=key: keys.append(key), size)
    return "".join(keys)


def test_the_least_recently_used_go_once_the_bytes_or_the_count_are_exceeded():
    assert made(Recent(32, 100), [(key, 30) for key in "abcadab"]) == "abcdb"
    assert made(Recent(3, 100), [(key, 0) for key in "abcadab"]) == "abcdb"


def test_two_values_over_the_budget_can_take_turns_but_not_three():
    assert made(Recent(32, 100), [(key, 500) for key in "ababca"]) == "abca"


def test_an_ops_size_counts_nested_weights():
    weight = np.ones((4, 4, 3, 3), np.float32)
    assert ops.Sequential(CONV, ops.Conv(weight=weight))._nbytes == CONV.weight.nbytes + weight.nbytes
