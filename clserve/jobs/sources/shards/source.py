"""The `Source` of shards.

Resuming needs every id before the first sample is run, and a tar file has no table of contents. On a disk, the listing
seeks from header to header. On S3 that takes a request for each sample, so shards are instead downloaded into the
`Spool` while they fit, and the driver hands out their samples from there.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.sources.access import TableFile, detect_outages, scan_files
from clserve.jobs.sources.columns import find_column, kept_columns
from clserve.jobs.sources.shards import stored_index
from clserve.jobs.sources.shards.headers import COLUMNS, MISSING, ShardIndex, list_samples
from clserve.jobs.sources.shards.samples import PrefetchedSamples, Runs, Sample, SampleReader
from clserve.jobs.sources.shards.spool import Spool
from clserve.jobs.sources.source import FileListing, InputFormat, ReadTask, Source
from clserve.jobs.storage import MANIFEST, LocalPath, StoragePath, locate
from clserve.jobs.storage.read_ahead import ReadAhead

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

_SAMPLES_PER_THREAD = 256

_Indexer = Callable[[str, TableFile, threading.Event], tuple[TableFile, ShardIndex]]
_Listed = dict[str, tuple[TableFile, ShardIndex]]


@dataclass(frozen=True, eq=False)
class ShardSource(Source):
    reader: SampleReader
    shards: list[TableFile]
    names: list[str]
    starts: np.ndarray  # the index of each shard's first sample, and then the total
    members: np.ndarray
    spool: Spool
    is_indexed: bool  # whether the output has this listing already
    unlisted: int  # shards

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        return functools.partial(self.reader.read, self._runs(inputs))

    def file_of(self, index: int) -> StoragePath:
        return self.shards[self._shard_of(index)].path

    def inputs_in_file(self, index: int) -> range:
        return range(*self.starts[(shard := self._shard_of(index)) : shard + 2])

    @property
    def kept_schema(self) -> pa.Schema | None:
        return self.reader.kept

    @property
    def is_partial(self) -> bool:
        return self.unlisted > 0

    def settings(self) -> dict[str, Any]:
        return {"input_column": list(self.reader.fields.values())}

    def caches(self) -> dict[str, bytes]:
        if self.is_indexed:
            return {}
        spans = zip(self.names, self.shards, itertools.pairwise(self.starts.tolist()), strict=True)
        indexes = {
            (name, shard.stat_hash): ShardIndex(self.ids[a:b], self.members[a:b]) for name, shard, (a, b) in spans
        }
        return {stored_index.NAME: stored_index.encode_indexes(indexes, self.reader.columns)}

    def split_points(self, inputs: np.ndarray) -> np.ndarray:
        return np.arange(_SAMPLES_PER_THREAD, len(inputs), _SAMPLES_PER_THREAD)

    def is_sequential(self, index: int, inputs_at_once: int) -> bool:
        return self.file_of(index) in self.spool

    def prefetch(
        self, inputs: np.ndarray, max_bytes: int, probes: Sequence[StoragePath], stop: threading.Event
    ) -> PrefetchedSamples:
        taken, nbytes = list[Sample](), 0
        for sample in detect_outages(functools.partial(self.reader.samples, self._runs(inputs), self._copy), probes):
            taken.append(sample)
            nbytes += 0 if isinstance(sample, Exception) else sum(map(len, filter(None, sample)))
            if nbytes > max_bytes or stop.is_set():
                break
        return PrefetchedSamples(inputs[: len(taken)], nbytes, self.reader, taken)

    def _copy(self, shard: TableFile) -> BinaryIO | None:
        return self.spool.open(shard.path) if shard.path in self.spool else None

    def _shard_of(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, "right")) - 1

    def _runs(self, inputs: np.ndarray) -> Runs:
        runs = np.split(inputs, np.flatnonzero(np.diff(np.searchsorted(self.starts, inputs, "right"))) + 1)
        return [(self.shards[self._shard_of(run[0])], self.members[run]) for run in runs if len(run)]


def _open(listing: FileListing, spec: "JobSpec", model_inputs: Sequence[str]) -> ShardSource:
    holds, reader = _choose_columns(spec, model_inputs)
    output, spool = locate(spec.output), Spool()
    stored = stored_index.load_indexes(output, reader.columns)
    # With --limit, later shards are left unread, unless the output may have results for them.
    limit = spec.limit if stored or not (output / MANIFEST).kind() else None
    known = set(stored)

    def index(name: str, file: TableFile, stop: threading.Event) -> tuple[TableFile, ShardIndex]:
        if (name, file.stat_hash) in stored:
            return file, stored.pop((name, file.stat_hash))
        with file.path.open() as opened:
            content = ReadAhead(opened, stop, is_local := isinstance(file.path, LocalPath))
            if not is_local and spool.add(file.path, content):
                content = ReadAhead(spool.open(file.path), stop, is_local=True)
            return file, list_samples(content, name, reader.columns)

    listed = _list_first(listing, index, limit, {name for name, _ in known}) if limit else scan_files(listing, index)
    shards, indexes = map(list, zip(*listed.values(), strict=True))
    is_indexed = known >= {(name, shard.stat_hash) for name, shard in zip(listed, shards, strict=True)}
    counts, members = [len(each.ids) for each in indexes], np.concatenate([each.members for each in indexes])
    if len(members) and (members["size"][:, 0] == MISSING).all():
        if spec.preprocess and not spec.input_column and (members["size"] != MISSING).any():
            holds, reader = "rows", reader._replace(needs_first=False)
        else:
            lacking = "an image. For their text, give --tokenizer or --preprocess"
            lacking = "an image, or a .txt, .json or .cls member" if spec.preprocess else lacking
            lacking = lacking if reader.columns[0] == "data" else f"a .{reader.columns[0]} member"
            raise InputError(f"no sample in {listing.single_file or listing.origin} has {lacking}")
    ids = pa.concat_arrays([each.ids for each in indexes])
    stat_hashes = np.repeat(np.array([shard.stat_hash for shard in shards], np.uint64), counts)
    starts, unlisted = np.cumsum([0, *counts]), len(listing.stat_hashes) - len(listed)
    return ShardSource(
        holds, listing.origin, ids, stat_hashes, reader, shards, [*listed], starts, members, spool, is_indexed, unlisted
    )


def _list_first(listing: FileListing, index: _Indexer, samples: int, earlier: Container[str]) -> _Listed:
    """The first shards, which have more than that many samples, and those that `earlier` runs have listed."""
    listed = _Listed()
    for name, stat_hash in sorted(listing.stat_hashes.items()):
        if samples >= 0 or name in earlier:
            listed |= scan_files(listing._replace(stat_hashes={name: stat_hash}), index)
            samples -= len(listed[name][1].ids)
    return listed


def _choose_columns(spec: "JobSpec", inputs: Sequence[str]) -> tuple[Literal["images", "text", "rows"], SampleReader]:
    def column(name: str) -> str:
        return find_column(name, COLUMNS, "a shard")

    if spec.id_column:
        raise InputError("--id-column is for tables. A shard's sample has the id SHARD/KEY")
    given = list(map(column, spec.input_column or ()))
    holds: Literal["images", "text", "rows"]
    if spec.preprocess:
        fields = {name: name for name in given or COLUMNS}
        holds = "images" if "data" in fields else "rows"
    elif spec.tokenizer and "data" not in given and len(given) <= 2:
        holds, fields = "text", dict(zip(("data", "pair"), given or ["txt"], strict=False))
    elif given in ([], ["data"]) and len(inputs) <= 1:
        holds, fields = "images", {"data": "data"}
    else:
        raise InputError(
            "a shard gives a model one image, or with --tokenizer one or two texts. For more, give --preprocess"
        )
    kept = {name: column(name) for name in kept_columns(spec.keep_columns, COLUMNS, "a shard")}
    schema = pa.schema({name: pa.binary() if own == "data" else pa.string() for name, own in kept.items()})
    columns = tuple(dict.fromkeys([*sorted(fields.values(), key=COLUMNS.index), *kept.values()]))
    return holds, SampleReader(columns, fields, schema if kept else None, tuple(kept.values()), holds == "text")


SHARDS = InputFormat("shard", "a .tar shard", "shards", [".tar"], _open, has_columns=True)
