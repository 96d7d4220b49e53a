from clserve.runtime.turns import Turns


def test_a_call_starts_when_all_ahead_of_it_have_left():
    turns, started = Turns(), []
    places = {name: turns.in_line(lambda name=name: started.append(name)) for name in "abcd"}
    for name in "abc":
        places[name].__enter__()
    assert started == ["a"]
    places["b"].__exit__(None, None, None)  # its thread woke first
    assert started == ["a"]
    places["a"].__exit__(None, None, None)
    assert started == ["a", "c"]
    places["c"].__exit__(None, None, None)
    with places["d"]:
        assert started == ["a", "c", "d"]
