"""`_failed.jsonl`, and the judgement that too much has failed."""

import contextlib
import json
from collections import Counter

import numpy as np

from clserve.errors import Error
from clserve.jobs.output import FAILED
from clserve.jobs.output.lease import Lease
from clserve.jobs.places import Place
from clserve.jobs.sources.source import Source

_FEWEST_THAT_STOP = 100
_IDS_AT_ONCE = 65536


class Failures:
    """The inputs whose last try failed, in this run or an earlier one."""

    def __init__(self, folder: Place, source: Source, missing: np.ndarray, limit: int | None) -> None:
        self._file, self._source, self._limit = folder / FAILED, source, limit
        self._earlier = self._read(missing)  # until they are tried again
        self._reasons: dict[int, str] = {}
        self._first_time = 0
        self._changed = True

    def __len__(self) -> int:
        return len(self._reasons)

    @property
    def earlier(self) -> np.ndarray:
        return np.array(sorted(self._earlier), np.int64)

    def add(self, number: int, reason: str) -> None:
        self._first_time += self._earlier.pop(number, None) is None
        self._reasons[number] = reason
        self._changed = True

    def clear(self, inputs: np.ndarray) -> None:
        if self._earlier:
            for number in inputs.tolist():
                self._changed |= self._earlier.pop(number, None) is not None

    def check(self, succeeded: int) -> None:
        """Raises once the job itself is more likely wrong than its inputs.

        Inputs that failed before do not count, and come last. So running it again gets past any run of bad ones.
        """
        if self._limit is not None:
            if len(self) > self._limit:
                raise self.verdict(f"more than --max-failed {self._limit}")
        elif self._first_time >= max(_FEWEST_THAT_STOP, len(self._source) // 100) and self._first_time > succeeded:
            raise self.verdict("more than have succeeded. If the inputs are to blame, raise --max-failed")

    def verdict(self, why: str) -> Error:
        commonest, count = Counter(self._reasons.values()).most_common(1)[0]
        example = self._source.ids[min(number for number, text in self._reasons.items() if text == commonest)].as_py()
        which = repr(example) if count == 1 else f"{count:,}, such as {example!r}"
        return Error(f"stopped after {len(self):,} inputs failed, {why}. See {self._file}. For {which}: {commonest}")

    def save(self, lease: Lease) -> None:
        if not self._changed:
            return
        if reasons := self._earlier | self._reasons:
            numbers = sorted(reasons)
            pairs = zip(self._source.ids_of(np.array(numbers)).to_pylist(), numbers, strict=True)
            lines = (json.dumps({"id": _plain(input_id), "error": reasons[number]}) for input_id, number in pairs)
            lease.publish(self._file, "".join(f"{line}\n" for line in lines).encode())
        else:
            lease.check()
            self._file.remove()
        self._changed = False

    def _read(self, missing: np.ndarray) -> dict[int, str]:
        by_id, found = {}, dict[int, str]()
        for line in self._file.read().splitlines() if self._file.kind() else []:
            with contextlib.suppress(ValueError, TypeError, KeyError):  # nothing depends on it but the order of work
                entry = json.loads(line)
                by_id[entry["id"]] = str(entry["error"])
        for start in range(0, len(missing) if by_id else 0, _IDS_AT_ONCE):
            some = missing[start : start + _IDS_AT_ONCE]
            pairs = zip(some.tolist(), map(_plain, self._source.ids_of(some).to_pylist()), strict=True)
            found |= {number: by_id[input_id] for number, input_id in pairs if input_id in by_id}
        return found


def _plain(input_id: object) -> str | int:
    return input_id if isinstance(input_id, int) else input_id.hex() if isinstance(input_id, bytes) else str(input_id)
