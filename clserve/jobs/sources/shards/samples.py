"""Reads samples from shards, by their members' offsets."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from clserve.errors import InputError
from clserve.jobs.sources.access import TableFile, read_failure
from clserve.jobs.sources.shards.headers import MAX_MEMBER_BYTES, MISSING, NOT_A_FILE, REPEATED, TOO_LARGE
from clserve.jobs.sources.source import Prefetched, ReadTask, Record, Records, checksum_of

if TYPE_CHECKING:
    import pyarrow as pa

_REQUEST_BYTES = 16 << 20
_MAX_GAP = 1 << 20  # between two samples that are read in one request
_PROBLEMS = {
    MISSING: "the sample has no {}",
    REPEATED: "the shard has more than one {} with this key, which is a member's name up to its first dot",
    TOO_LARGE: f"its {{}} is larger than the limit of {MAX_MEMBER_BYTES >> 20} MB",
    NOT_A_FILE: "its {} is a link or a sparse file. Pack the shard with tar --dereference --hard-dereference",
}

Runs = list[tuple[TableFile, np.ndarray]]  # shards, each with the members of the wanted samples in it
Sample: TypeAlias = list[bytes | None] | Exception  # the content of each column's member, if there is one


class SampleReader(NamedTuple):
    columns: tuple[str, ...]  # those of the members
    fields: dict[str, str]  # the column for each of a record's fields
    kept: "pa.Schema | None"
    kept_columns: tuple[str, ...]
    is_text: bool
    needs_first: bool = True  # whether a sample fails without the first of `columns`

    def read(self, runs: Runs) -> Records:
        return self.records(self.samples(runs))

    def samples(
        self, runs: Runs, local_copy: Callable[[TableFile], BinaryIO | None] = lambda _: None
    ) -> Generator[Sample, None, None]:
        for shard, members in runs:
            for group in _requests(members):
                try:
                    with (copy := local_copy(shard)) or shard.path.open() as opened:
                        samples = list(self._read_group(opened, group))
                    if copy is None:
                        shard.check_unchanged()
                except (OSError, ValueError, MemoryError) as error:
                    samples = [read_failure(shard.path, error, f"cannot be read from {shard.path.name!r}")] * len(group)
                yield from samples

    def _read_group(self, opened: BinaryIO, group: np.ndarray) -> Iterator[Sample]:
        def read(offset: int, size: int) -> bytes:
            if start <= offset <= start + len(block) - size:
                return block[offset - start : offset - start + size]
            opened.seek(offset)
            if len(content := opened.read(size)) < size:
                raise InputError("it was truncated while the job ran")
            return content

        # From the first sample to the last. Their other members are usually in between.
        (start, _), (last, size), block = group[0, 0].item(), group[-1, 0].item(), b""
        block = read(start, last + max(size, 0) - start)
        for members in group.tolist():
            sizes = [0 if size == MISSING else size for _, size in members]
            sizes[0] = members[0][1] if self.needs_first else sizes[0]
            if (worst := min(sizes)) < 0:
                column = self.columns[sizes.index(worst)]
                yield InputError(_PROBLEMS[worst].format("image" if column == "data" else f".{column} member"))
            else:
                yield [None if size == MISSING else read(offset, size) for offset, size in members]

    def records(self, samples: Iterable[Sample]) -> Records:
        for sample in samples:
            try:
                yield sample if isinstance(sample, Exception) else self._record(sample)
            except InputError as error:
                yield error

    def _record(self, sample: list[bytes | None]) -> Record:
        values = {column: _decoded(column, content) for column, content in zip(self.columns, sample, strict=True)}
        for column in self.fields.values() if self.is_text else ():
            if not (values[column] or "").strip():
                raise InputError(f"its .{column} member is empty")
        fields = {field: values[column] for field, column in self.fields.items()}
        if self.kept is None:
            return Record(fields)
        from clserve.jobs.storage.arrow import one_row

        kept = [values[column] for column in self.kept_columns]
        return Record(fields, one_row(kept, self.kept), checksum_of(kept))


def _decoded(column: str, content: bytes | None) -> Any:
    try:
        return content if content is None or column == "data" else content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"its .{column} member is not UTF-8 text") from None


def _requests(members: np.ndarray) -> Iterator[np.ndarray]:
    """Groups samples whose first members are close together."""
    first = end = total = 0
    offsets, sizes = members["offset"][:, 0].tolist(), members["size"].clip(0).tolist()
    for row, (offset, own) in enumerate(zip(offsets, sizes, strict=True)):
        if row > first and (not 0 <= offset - end <= _MAX_GAP or total > _REQUEST_BYTES):
            yield members[first:row]
            first, total = row, 0
        total += sum(own) + (offset - end) * (row > first)
        end = offset + own[0]
    yield members[first:]


@dataclass(frozen=True, eq=False)
class PrefetchedSamples(Prefetched):
    reader: SampleReader
    samples: list[Sample]

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        wanted = np.flatnonzero(np.isin(self.inputs, inputs)).tolist()
        return functools.partial(self.reader.records, [self.samples[position] for position in wanted])
