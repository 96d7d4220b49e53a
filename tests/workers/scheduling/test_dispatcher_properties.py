"""The dispatcher under any order of arrivals, answers, cancellations, deaths and draining."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from clserve.workers.scheduling import dynamic_batching
from clserve.workers.scheduling.dispatcher import Dispatcher
from clserve.workers.scheduling.fair_queue import QueueEntry

# What a batch does to the call that holds it: kills its worker, hangs it, or ends past its timeout.
FAULTS = st.sampled_from([None, None, None, "kills", "hangs", "late"])


class SimulatedPool(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 3), max_in_flight=st.integers(1, 3), max_retries=st.integers(0, 3))
    def start(self, workers, max_in_flight, max_retries):
        self.dispatcher = Dispatcher(max_retries)
        self.max_in_flight, self.max_retries = max_in_flight, max_retries
        self.live, self.draining, self.down = set(), set(), set(range(workers))
        self.faults, self.ended, self.cancelled = {}, {}, set()
        self.accidents = Counter()
        self.replacements_start()

    def end(self, entries, how):
        for entry in entries:
            assert entry not in self.ended
            self.ended[entry] = how

    def running(self, worker_id):
        return [entry for merged in self.dispatcher.in_flight(worker_id) for entry in merged.entries]

    def take_down(self, worker_id):
        self.live.remove(worker_id)
        self.draining.discard(worker_id)
        self.down.add(worker_id)

    def lose(self, worker_id, culprit=None):
        self.take_down(worker_id)
        self.end(self.dispatcher.remove_worker(worker_id, culprit).failed, "failed")

    def work(self, worker_id):
        for merged in self.dispatcher.in_flight(worker_id)[:1]:
            faults = {self.faults[entry] for entry in merged.entries}
            if faults & {"kills", "hangs"}:
                self.lose(worker_id, None if "kills" in faults else merged.entries[0])
                return
            self.dispatcher.finish(merged, seconds=0.001)
            if "late" in faults:
                self.end(self.dispatcher.retry(merged.entries).failed, "failed")
            else:
                self.end(merged.entries, "done")

    @rule(caller=st.sampled_from("abc"), merge_key=st.sampled_from([None, 1, 2]), faults=st.lists(FAULTS, max_size=5))
    def batches_arrive(self, caller, merge_key, faults):
        for fault in faults:
            entry = QueueEntry(caller=caller, merge_key=merge_key, rows=1, nbytes=dynamic_batching.MAX_BYTES // 3)
            self.faults[entry] = fault
            self.dispatcher.add(entry)

    @rule()
    def assign(self):
        while merged := self.dispatcher.assign():
            assert merged.worker_id in self.live - self.draining
            for entry in [entry for entry in merged.entries if entry in self.cancelled]:
                self.dispatcher.leave_out(merged, entry)
                self.end([entry], "cancelled")
        idle = [worker_id for worker_id in self.live - self.draining if not self.running(worker_id)]
        assert not (idle and self.dispatcher.queued), "a batch waits beside an idle worker"

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def a_worker_works(self, data):
        self.work(data.draw(st.sampled_from(sorted(self.live))))

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def a_worker_is_killed(self, data):
        worker_id = data.draw(st.sampled_from(sorted(self.live)))
        self.accidents.update(self.running(worker_id))
        self.lose(worker_id)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def a_worker_drains(self, data):
        self.drain(data.draw(st.sampled_from(sorted(self.live))))

    def drain(self, worker_id):
        self.draining.add(worker_id)
        held = self.running(worker_id)
        assert self.dispatcher.drain_worker(worker_id) == (not held)
        if not held:
            self.take_down(worker_id)

    @rule()
    def replacements_start(self):
        while self.down:
            self.live.add(worker_id := self.down.pop())
            self.dispatcher.add_worker(worker_id, self.max_in_flight)

    @precondition(lambda self: self.faults)
    @rule(data=st.data(), noticed=st.booleans())
    def a_batch_is_cancelled(self, data, noticed):
        self.cancelled.add(entry := data.draw(st.sampled_from(list(self.faults))))
        if noticed and self.dispatcher.withdraw(entry):
            self.end([entry], "cancelled")

    @invariant()
    def each_entry_is_in_one_place(self):
        running = [entry for worker_id in self.live for entry in self.running(worker_id)]
        assert len(set(running) - set(self.ended)) == len(running)
        assert len(running) + len(self.ended) + self.dispatcher.queued == len(self.faults)
        assert self.dispatcher.busy == sum(bool(self.running(worker_id)) for worker_id in self.live)

    @invariant()
    def no_worker_holds_too_much(self):
        for worker_id in self.live:
            assert len(self.dispatcher.in_flight(worker_id)) <= self.max_in_flight
            assert len(self.running(worker_id)) == 1 or not any(entry.isolated for entry in self.running(worker_id))
            for first, *others in (merged.entries for merged in self.dispatcher.in_flight(worker_id)):
                assert len(others) < 3
                assert all(first.merge_key is not None and other.merge_key == first.merge_key for other in others)

    def teardown(self):
        """Once the accidents stop, every entry ends, and a sound one fails only if they kept hitting it."""
        for _ in range(10 * len(getattr(self, "faults", ()))):
            for worker_id in sorted(self.draining):
                self.drain(worker_id)
            self.replacements_start()
            self.assign()
            for worker_id in sorted(self.live):
                self.work(worker_id)
        for entry, fault in getattr(self, "faults", {}).items():
            outcomes = {"failed" if fault else "done"}
            outcomes |= {"cancelled"} if entry in self.cancelled else set()
            outcomes |= {"failed"} if self.accidents[entry] >= max(1, self.max_retries) else set()
            assert self.ended[entry] in outcomes
            assert self.ended[entry] != "failed" or entry.failures > self.max_retries
            assert entry.failures <= max(2, self.max_retries + 1)


TestSimulatedPool = SimulatedPool.TestCase
TestSimulatedPool.settings = settings(max_examples=100, stateful_step_count=40)
