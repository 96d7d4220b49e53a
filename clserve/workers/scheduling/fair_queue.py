"""The queue of batches that wait for their first attempt."""

from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar


@dataclass(eq=False, kw_only=True)
class QueueEntry:
    """What scheduling needs to know of a batch."""

    caller: Hashable
    merge_key: Hashable | None = None  # batches with equal keys may be merged; None is never merged
    rows: int = 0
    nbytes: int = 0  # of the batch and its result
    timeout: float | None = None
    failures: int = 0
    isolated: bool = False  # it may have crashed a worker, so it must be the only batch on its worker


Entry = TypeVar("Entry", bound=QueueEntry)


class FairQueue(Generic[Entry]):
    """Serves callers round-robin, and each caller's entries in order. Every operation takes constant time."""

    def __init__(self) -> None:
        self._by_caller: OrderedDict[Hashable, OrderedDict[Entry, None]] = OrderedDict()  # the next to be served first
        self._by_merge_key: dict[Hashable, OrderedDict[Entry, None]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._by_caller.get(entry.caller, ())

    def add(self, entry: Entry) -> None:
        self._count += 1
        for index, key in self._indexes(entry):
            index.setdefault(key, OrderedDict())[entry] = None

    def remove(self, entry: Entry) -> None:
        self._count -= 1
        for index, key in self._indexes(entry):
            del index[key][entry]
            if not index[key]:
                del index[key]

    def pop(self) -> Entry:
        caller = next(iter(self._by_caller))
        self._by_caller.move_to_end(caller)
        entry = next(iter(self._by_caller[caller]))
        self.remove(entry)
        return entry

    def mergeable_with(self, entry: Entry) -> Collection[Entry]:
        """Oldest first."""
        return self._by_merge_key.get(entry.merge_key, ())

    def _indexes(self, entry: Entry) -> list[tuple[dict[Hashable, OrderedDict[Entry, None]], Hashable]]:
        if entry.merge_key is None:
            return [(self._by_caller, entry.caller)]
        return [(self._by_caller, entry.caller), (self._by_merge_key, entry.merge_key)]
