"""What a reader does: reads and decodes some inputs, and stacks them into batches by shape."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from clserve.jobs.decoding import ArrayDecoder, ImageDecoder, Row
from clserve.jobs.places import reason
from clserve.jobs.places.outages import Outage
from clserve.jobs.sources.source import Portion, Stored, checksum

_MOST_SHAPES = 32

# The name, shape and dtype of each of a row's arrays. A lone array has no name.
Form = tuple[tuple[str | None, tuple[int, ...], np.dtype], ...]


def form_of(row: Row) -> Form:
    return tuple((name, array.shape, array.dtype) for name, array in _named(row).items())


def _named(row: Row) -> dict[str | None, np.ndarray]:
    return dict(row.items()) if isinstance(row, dict) else {None: row}


class Group(NamedTuple):
    """The inputs of one batch."""

    form: Form
    positions: list[int]  # in the portion
    checksums: list[int]


@dataclass
class Reading:
    """All that the driver hears of a read."""

    groups: list[Group] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    count: int = 0  # of the inputs that it got to. The rest are for another read.
    outage: Outage | None = None  # that the next input met
    read_seconds: float = 0
    decode_seconds: float = 0


def _until_outage(inputs: Iterator[Stored | Exception], reading: Reading) -> Iterator[Stored | Exception]:
    try:
        yield from inputs
    except Outage as outage:
        reading.outage = outage


class Reader(NamedTuple):
    decode: ImageDecoder | ArrayDecoder
    most_bytes: int
    fixed_rows: int | None  # the only batch size that the model takes
    min_rows: int = 1  # the smallest

    def most_batches(self, inputs: int) -> int:
        return 1 if self.decode.one_shape else min(inputs, _MOST_SHAPES)

    def __call__(self, portion: Portion, most_batches: int) -> tuple[Reading, list[Row]]:
        started = time.perf_counter()
        reading, rows, held = Reading(), dict[Form, tuple[Group, list[Row]]](), 0
        with contextlib.closing(portion()) as inputs:
            for position, stored in enumerate(_until_outage(inputs, reading)):
                fetched = time.perf_counter()
                try:
                    if isinstance(stored, Exception):
                        raise stored
                    row = self.decode(stored)
                except Exception as error:
                    reading.failures[position] = reason(error)
                else:
                    form = form_of(row)
                    if form not in rows and len(rows) == most_batches:
                        break
                    group, members = rows.setdefault(form, (Group(form, [], []), []))
                    group.positions.append(position)
                    group.checksums.append(checksum(stored))
                    members.append(row)
                    held += sum(array.nbytes for array in _named(row).values())
                reading.count += 1
                reading.decode_seconds += time.perf_counter() - fetched
                if held >= self.most_bytes:
                    break
        reading.read_seconds = time.perf_counter() - started - reading.decode_seconds
        reading.groups = [group for group, _ in rows.values()]
        return reading, [self._stacked(members) for _, members in rows.values()]

    def _stacked(self, rows: list[Row]) -> Row:
        filled = [_named(row) for row in rows + rows[-1:] * ((self.fixed_rows or self.min_rows) - len(rows))]
        batch = {name: np.stack([row[name] for row in filled]) for name in filled[0]}
        return batch[None] if None in batch else {str(name): array for name, array in batch.items()}
