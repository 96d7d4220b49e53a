import threading

from clserve.workers.couriers import Couriers


def test_errands_that_wait_for_a_later_one_do_not_stop_it():
    couriers, last, woken = Couriers(), threading.Event(), []
    for _ in range(10):
        couriers.send(lambda: woken.append(last.wait(60)))
    couriers.send(last.set)
    couriers.close()
    assert woken == [True] * 10
