"""The body of a read task: reads and decodes some inputs, and stacks their rows into a batch for each schema."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from clserve.jobs.sources.access import detect_outages
from clserve.jobs.sources.source import ReadTask, checksum
from clserve.jobs.storage import StoragePath, reason
from clserve.jobs.storage.outages import Outage
from clserve.jobs.transforms.decoding import Decoder, Row
from clserve.ops.batches import by_name, from_names

_MAX_SHAPES = 32

# The name, shape and dtype of each of a row's arrays. A lone array has no name.
RowSchema = tuple[tuple[str | None, tuple[int, ...], np.dtype], ...]


def schema_of(row: Row) -> RowSchema:
    return tuple((name, array.shape, array.dtype) for name, array in by_name(row).items())


class DecodedBatch(NamedTuple):
    schema: RowSchema
    positions: list[int]  # of its rows, among the task's inputs
    checksums: list[int]


@dataclass
class ReadReport:
    """What a read task tells the driver. The batches themselves stay in the object store."""

    batches: list[DecodedBatch] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    count: int = 0  # of the inputs that it handled. The rest go back to the queue.
    outage: Outage | None = None  # if that is what stopped it
    read_seconds: float = 0
    decode_seconds: float = 0


@dataclass(frozen=True, eq=False)
class BatchReader:
    decode: Decoder
    probes: Sequence[StoragePath]  # files that tell a storage outage from the fault of one file
    max_bytes: int
    fixed_rows: int | None  # the only batch size that the model takes
    min_rows: int = 1  # smaller batches are padded by repeating their last row

    def max_batches(self, inputs: np.ndarray) -> int:
        return 1 if self.decode.one_shape else min(len(inputs), _MAX_SHAPES)

    def __call__(self, task: ReadTask, max_batches: int) -> tuple[ReadReport, list[Row]]:
        started = time.perf_counter()
        report, rows, nbytes = ReadReport(), dict[RowSchema, tuple[DecodedBatch, list[Row]]](), 0
        records = detect_outages(task, self.probes)
        try:
            for position, record in enumerate(records):
                fetched = time.perf_counter()
                try:
                    if isinstance(record, Exception):
                        raise record
                    row = self.decode(dict(record.fields))
                except Exception as error:
                    report.failures[position] = reason(error)
                else:
                    schema = schema_of(row)
                    if schema not in rows and len(rows) == max_batches:
                        break
                    info, members = rows.setdefault(schema, (DecodedBatch(schema, [], []), []))
                    info.positions.append(position)
                    info.checksums.append(checksum(record))
                    members.append(row)
                    nbytes += sum(array.nbytes for array in by_name(row).values())
                report.count += 1
                report.decode_seconds += time.perf_counter() - fetched
                if nbytes >= self.max_bytes:
                    break
        except Outage as outage:
            report.outage = outage
        finally:
            records.close()
        report.read_seconds = time.perf_counter() - started - report.decode_seconds
        report.batches = [info for info, _ in rows.values()]
        return report, [self._stack(members) for _, members in rows.values()]

    def _stack(self, rows: list[Row]) -> Row:
        padded = [by_name(row) for row in rows + rows[-1:] * ((self.fixed_rows or self.min_rows) - len(rows))]
        return from_names({name: np.stack([row[name] for row in padded]) for name in padded[0]})
