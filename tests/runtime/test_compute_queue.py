from clserve.runtime.compute_queue import QueuedCalls


def test_a_call_starts_when_all_ahead_of_it_have_left():
    calls, started = QueuedCalls(), []
    places = {name: calls.enqueued(lambda name=name: started.append(name)) for name in "abcd"}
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
