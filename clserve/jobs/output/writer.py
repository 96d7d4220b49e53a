"""The body of a write task: turns computed batches into a part, and stages it for the driver to commit."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clserve.jobs.output.parts import encode_part
from clserve.jobs.sources.columns import IMAGE_SIZE
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.arrow import numbers, texts
from clserve.jobs.transforms.batching import RowMetadata
from clserve.jobs.transforms.columns import ColumnEncoder
from clserve.jobs.transforms.image_files import ImageEncoder
from clserve.jobs.transforms.interface import Postprocessor
from clserve.jobs.transforms.postprocessing import postprocess


class WriteTask(NamedTuple):
    staged: StoragePath  # where to write the part
    ids: list[pa.Array]  # of each batch
    starts: list[int]  # in each batch, the row that has its first id
    ledger: np.ndarray
    schema: pa.Schema | None  # of the postprocessor's columns in the parts so far


class WriteReport(NamedTuple):
    seconds: float
    failures: dict[int, str]  # by position among the task's rows. If all of them failed, nothing was staged.
    schema: pa.Schema | None  # of the postprocessor's columns in this part


class _Batch(NamedTuple):
    ids: pa.Array
    outputs: dict[str, np.ndarray]
    metadata: RowMetadata


class Encoding(NamedTuple):
    """How results become columns: through `postprocess`, else as `images`, else as they are."""

    columns: ColumnEncoder
    images: ImageEncoder | None = None
    postprocess: Postprocessor | None = None
    kept: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """Of the results' columns. A user's hook does not declare its own."""
        if self.postprocess:
            return list(getattr(getattr(self.postprocess, "schema", None), "names", []))
        return ["image"] if self.images else self.columns.names


@dataclass(frozen=True, eq=False)
class PartWriter:
    folder: StoragePath
    job: str
    encoding: Encoding

    def __call__(self, task: WriteTask, objects: Sequence[Any]) -> WriteReport:
        """`objects` has each batch's result, and then each one's `RowMetadata` if the job has any."""
        started, count, encoding = time.perf_counter(), len(task.ids), self.encoding
        batches = list(map(self._batch, task.ids, task.starts, objects, objects[count:] or [RowMetadata()] * count))
        table, ledger = pa.Table.from_batches(map(self._id_and_kept, batches)), task.ledger
        failures, schema = dict[int, str](), None
        if encoding.postprocess:
            results, failures = postprocess(encoding.postprocess, self._rows(batches), table.column_names, task.schema)
            if results is None:
                return WriteReport(time.perf_counter() - started, failures, None)
            succeeded = np.isin(np.arange(len(ledger)), list(failures), invert=True)
            table, ledger, schema = table.filter(numbers(succeeded)), ledger[succeeded], results.schema
        else:
            results = pa.Table.from_batches(self._results(batch, task.staged) for batch in batches)
        table = pa.Table.from_arrays([*table.columns, *results.columns], table.column_names + results.column_names)
        task.staged.write(encode_part(table, self.job, ledger))
        return WriteReport(time.perf_counter() - started, failures, schema)

    def _batch(self, ids: pa.Array, start: int, result: Any, metadata: RowMetadata) -> _Batch:
        names, rows = self.encoding.columns.outputs, slice(start, start + len(ids))
        named = result if isinstance(result, dict) else {names[0]: result}
        return _Batch(ids, {name: named[name][rows] for name in names}, metadata.select(rows))

    def _id_and_kept(self, batch: _Batch) -> pa.RecordBatch:
        ids = batch.ids.cast(pa.string()) if batch.ids.type == pa.large_string() else batch.ids
        kept, sizes, _ = batch.metadata
        columns = {}
        if sizes is not None:
            columns = {name: numbers(sides, sides > 0) for name, sides in zip(IMAGE_SIZE, sizes.T, strict=True)}
        if kept is not None:  # a table's own `width` or `height` is copied like any other column
            columns |= zip(kept.schema.names, kept.columns, strict=True)
        return pa.RecordBatch.from_arrays([ids, *map(columns.get, self.encoding.kept)], ["id", *self.encoding.kept])

    def _rows(self, batches: list[_Batch]) -> Iterator[tuple[dict[str, np.ndarray], dict[str, Any]]]:
        for ids, outputs, (kept, sizes, lengths) in batches:
            rows = [{"id": each} for each in ids.to_pylist()]
            for row, columns in zip(rows, [] if kept is None else kept.to_pylist(), strict=False):
                row |= columns
            for row, (width, height) in zip(rows, [] if sizes is None else sizes.tolist(), strict=False):
                row |= {"width": width or None, "height": height or None}
            yield from zip(self.encoding.columns.rows(outputs, lengths), rows, strict=True)

    def _results(self, batch: _Batch, staged: StoragePath) -> pa.RecordBatch:
        if encoder := self.encoding.images:
            (pixels,) = batch.outputs.values()
            columns = {"image": self._write_images(encoder, batch.ids, pixels, staged.parent / f"{staged.name}.image")}
        else:
            columns = self.encoding.columns.encode(batch.outputs, batch.metadata.lengths)
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def _write_images(self, encoder: ImageEncoder, ids: pa.Array, images: np.ndarray, scratch: StoragePath) -> pa.Array:
        """Returns their paths. They are written before the part, so that no row names a missing file."""
        paths = [encoder.path(input_id) for input_id in ids.to_pylist()]
        for path, image in zip(paths, images, strict=True):
            (self.folder / path).replace_with(encoder.encode(image), scratch)
        return texts(paths).cast(pa.string())
