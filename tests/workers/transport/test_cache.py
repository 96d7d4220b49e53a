import numpy as np
import pytest
from cachetools import Cache, LRUCache

from clserve import ops
from clserve.ops.interface import nbytes_of
from clserve.workers.transport.cache import LoadingCache
from tests.support.workload import CONV


def loaded(cache, sizes):
    """The keys whose values had to be loaded, of those asked for in turn."""
    keys = []
    for key, size in sizes:
        cache.get(key, lambda key=key: keys.append(key), size)
    return "".join(keys)


def test_the_least_recently_used_go_once_the_bytes_or_the_count_are_exceeded():
    assert loaded(LoadingCache(32, 100), [(key, 30) for key in "abcadab"]) == "abcdb"
    assert loaded(LoadingCache(3, 100), [(key, 0) for key in "abcadab"]) == "abcdb"


def test_two_values_over_the_budget_can_take_turns_but_not_three():
    assert loaded(LoadingCache(32, 100), [(key, 500) for key in "ababca"]) == "abca"


def test_ctrl_c_in_an_eviction_leaves_the_cache_usable(monkeypatch):
    def interrupted(entries, key):
        Cache.__delitem__(entries, key)
        raise KeyboardInterrupt

    cache = LoadingCache(2)
    monkeypatch.setattr(LRUCache, "__delitem__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loaded(cache, [(key, 0) for key in "abc"])
    monkeypatch.undo()
    assert loaded(cache, [(key, 0) for key in "defg"]) == "defg"


def test_an_ops_size_counts_nested_weights():
    weight = np.ones((4, 4, 3, 3), np.float32)
    assert nbytes_of(ops.Sequential(CONV, ops.Conv(weight=weight))) == CONV.weight.nbytes + weight.nbytes
