import itertools

from clserve.bench.timing import run_interleaved, speed_ratio, time_calls


def test_warm_up_rounds_are_run_and_discarded():
    tick = itertools.count().__next__
    assert run_interleaved({"a": tick, "b": tick}, rounds=2, warm_up=1) == {"a": [3, 4], "b": [2, 5]}


def test_a_ratio_is_taken_within_each_round():
    assert str(speed_ratio([1, 10, 100], baseline=[3, 20, 150])) == "2.00x (1.50 to 3.00)"


def test_the_minimum_number_of_calls_is_timed():
    assert len(time_calls(list, min_calls=3)) == 3
