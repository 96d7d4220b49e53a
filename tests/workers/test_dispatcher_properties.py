"""The dispatcher under any order of arrivals, answers, cancellations, deaths and retirements."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from clserve.workers import merging
from clserve.workers.backlog import Ticket
from clserve.workers.dispatcher import Dispatcher

# What a batch does to the launch that holds it: kills its worker, hangs it, or ends past its timeout.
FLAWS = st.sampled_from([None, None, None, "kills", "hangs", "late"])


class Pool(RuleBasedStateMachine):
    @initialize(slots=st.integers(1, 3), depth=st.integers(1, 3), max_retries=st.integers(0, 3))
    def start(self, slots, depth, max_retries):
        self.dispatcher = Dispatcher(max_retries)
        self.depth, self.max_retries = depth, max_retries
        self.live, self.retiring, self.down = set(), set(), set(range(slots))
        self.flaws, self.ended, self.cancelled = {}, {}, set()
        self.accidents = Counter()
        self.replacements_start()

    def end(self, tickets, how):
        for ticket in tickets:
            assert ticket not in self.ended
            self.ended[ticket] = how

    def running(self, slot):
        return [ticket for bundle in self.dispatcher.bundles(slot) for ticket in bundle.tickets]

    def take_down(self, slot):
        self.live.remove(slot)
        self.retiring.discard(slot)
        self.down.add(slot)

    def lose(self, slot, culprit=None):
        self.take_down(slot)
        self.end(self.dispatcher.lose_slot(slot, culprit).given_up, "given up")

    def work(self, slot):
        for bundle in self.dispatcher.bundles(slot)[:1]:
            flaws = {self.flaws[ticket] for ticket in bundle.tickets}
            if flaws & {"kills", "hangs"}:
                self.lose(slot, None if "kills" in flaws else bundle.tickets[0])
                return
            self.dispatcher.finish(bundle, seconds=0.001)
            if "late" in flaws:
                self.end(self.dispatcher.retry(bundle.tickets).given_up, "given up")
            else:
                self.end(bundle.tickets, "done")

    @rule(caller=st.sampled_from("abc"), kind=st.sampled_from([None, 1, 2]), flaws=st.lists(FLAWS, max_size=5))
    def batches_arrive(self, caller, kind, flaws):
        for flaw in flaws:
            ticket = Ticket(caller=caller, kind=kind, rows=1, size=merging.MAX_BYTES // 3)
            self.flaws[ticket] = flaw
            self.dispatcher.add(ticket)

    @rule()
    def assign(self):
        while bundle := self.dispatcher.assign():
            assert bundle.slot in self.live - self.retiring
            for ticket in [ticket for ticket in bundle.tickets if ticket in self.cancelled]:
                self.dispatcher.leave_out(bundle, ticket)
                self.end([ticket], "cancelled")
        idle = [slot for slot in self.live - self.retiring if not self.running(slot)]
        assert not (idle and self.dispatcher.queued), "a batch waits beside an idle worker"

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def a_worker_works(self, data):
        self.work(data.draw(st.sampled_from(sorted(self.live))))

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def a_worker_is_killed(self, data):
        slot = data.draw(st.sampled_from(sorted(self.live)))
        self.accidents.update(self.running(slot))
        self.lose(slot)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def a_worker_retires(self, data):
        self.retire(data.draw(st.sampled_from(sorted(self.live))))

    def retire(self, slot):
        self.retiring.add(slot)
        held = self.running(slot)
        assert self.dispatcher.retire_slot(slot) == (not held)
        if not held:
            self.take_down(slot)

    @rule()
    def replacements_start(self):
        while self.down:
            self.live.add(slot := self.down.pop())
            self.dispatcher.open_slot(slot, self.depth)

    @precondition(lambda self: self.flaws)
    @rule(data=st.data(), noticed=st.booleans())
    def a_batch_is_cancelled(self, data, noticed):
        self.cancelled.add(ticket := data.draw(st.sampled_from(list(self.flaws))))
        if noticed and self.dispatcher.withdraw(ticket):
            self.end([ticket], "cancelled")

    @invariant()
    def each_ticket_is_in_one_place(self):
        running = [ticket for slot in self.live for ticket in self.running(slot)]
        assert len(set(running) - set(self.ended)) == len(running)
        assert len(running) + len(self.ended) + self.dispatcher.queued == len(self.flaws)
        assert self.dispatcher.busy == sum(bool(self.running(slot)) for slot in self.live)

    @invariant()
    def no_worker_holds_too_much(self):
        for slot in self.live:
            assert len(self.dispatcher.bundles(slot)) <= self.depth
            assert len(self.running(slot)) == 1 or not any(ticket.alone for ticket in self.running(slot))
            for first, *others in (bundle.tickets for bundle in self.dispatcher.bundles(slot)):
                assert len(others) < 3
                assert all(first.kind is not None and other.kind == first.kind for other in others)

    def teardown(self):
        """Once the accidents stop, every ticket ends, and a sound one fails only if they kept hitting it."""
        for _ in range(10 * len(getattr(self, "flaws", ()))):
            for slot in sorted(self.retiring):
                self.retire(slot)
            self.replacements_start()
            self.assign()
            for slot in sorted(self.live):
                self.work(slot)
        for ticket, flaw in getattr(self, "flaws", {}).items():
            fates = {"given up" if flaw else "done"}
            fates |= {"cancelled"} if ticket in self.cancelled else set()
            fates |= {"given up"} if self.accidents[ticket] >= max(1, self.max_retries) else set()
            assert self.ended[ticket] in fates
            assert self.ended[ticket] != "given up" or ticket.failures > self.max_retries
            assert ticket.failures <= max(2, self.max_retries + 1)


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=100, stateful_step_count=40)
