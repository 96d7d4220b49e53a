"""The retry rules: which batches a failure counts against, which run again, and which fail for good."""

from typing import Generic, NamedTuple

from clserve.workers.scheduling.fair_queue import Entry


class RetryDecision(NamedTuple, Generic[Entry]):
    retried: list[Entry]
    failed: list[Entry]


def after_failed_call(entries: list[Entry], max_retries: int) -> RetryDecision[Entry]:
    """For the batches of one call that failed. If they were merged, the failure counts against none of them."""
    if len(entries) == 1:
        entries[0].failures += 1
        if entries[0].failures > max_retries:
            return RetryDecision([], entries)
        # The last attempt runs in isolation, so that another batch cannot make it fail.
        entries[0].isolated |= entries[0].failures == max_retries
    return RetryDecision(entries, [])


def after_lost_worker(calls: list[list[Entry]], culprit: Entry | None, max_retries: int) -> RetryDecision[Entry]:
    """For the batches of all calls that were in flight on a worker. `culprit` is in the call that ended it, if known.

    A batch fails only if it is certainly the cause. If several could be, the failure counts against each, and each
    is retried in isolation, which shows which one it was.
    """
    in_flight = [entry for call in calls for entry in call]
    blamed = next((call for call in calls if culprit in call), None)
    suspects = blamed or in_flight
    # A merged batch may time out, or run out of memory, only because it was merged.
    counts = blamed is None or len(blamed) == 1
    for entry in suspects:
        entry.isolated = True
        entry.failures += counts
    failed = suspects if len(suspects) == 1 and suspects[0].failures > max_retries else []
    return RetryDecision([entry for entry in in_flight if entry not in failed], failed)
