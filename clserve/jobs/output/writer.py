"""The body of a write task: encodes results as a part, and stages it for the driver to commit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clserve.jobs.output.parts import encode_part
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.arrow import texts
from clserve.jobs.transforms.columns import ColumnEncoder
from clserve.jobs.transforms.image_files import ImageEncoder


class WriteTask(NamedTuple):
    staged: StoragePath  # where to write the part
    ids: list[pa.Array]  # of each batch
    ledger: np.ndarray


class PartWriter(NamedTuple):
    folder: StoragePath
    job: str
    columns: ColumnEncoder
    images: ImageEncoder | None

    def __call__(self, task: WriteTask, results: Sequence[np.ndarray | Mapping[str, np.ndarray]]) -> None:
        batches = [self._batch(ids, result, task.staged) for ids, result in zip(task.ids, results, strict=True)]
        task.staged.write(encode_part(pa.Table.from_batches(batches), self.job, task.ledger))

    def _batch(
        self, ids: pa.Array, result: np.ndarray | Mapping[str, np.ndarray], staged: StoragePath
    ) -> pa.RecordBatch:
        named = result if isinstance(result, Mapping) else {self.columns.outputs[0]: result}
        rows = {name: named[name][: len(ids)] for name in self.columns.outputs}  # without the batch's padding
        if self.images:
            (pixels,) = rows.values()
            columns = {"image": self._write_images(self.images, ids, pixels, staged.parent / f"{staged.name}.image")}
        else:
            columns = self.columns.encode(rows)
        ids = ids.cast(pa.string()) if ids.type == pa.large_string() else ids
        return pa.RecordBatch.from_arrays([ids, *columns.values()], ["id", *columns])

    def _write_images(self, encoder: ImageEncoder, ids: pa.Array, images: np.ndarray, scratch: StoragePath) -> pa.Array:
        """Returns their paths. They are written before the part, so that no row names a missing file."""
        paths = [encoder.path(input_id) for input_id in ids.to_pylist()]
        for path, image in zip(paths, images, strict=True):
            (self.folder / path).replace_with(encoder.encode(image), scratch)
        return texts(paths).cast(pa.string())
