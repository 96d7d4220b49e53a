"""What a writer does: turns results into a part, and leaves it for the driver to commit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clserve.jobs.arrow import texts
from clserve.jobs.output.columns import Columns
from clserve.jobs.output.parts import encode_part
from clserve.jobs.output.pictures import Pictures
from clserve.jobs.places import Place


class Shipment(NamedTuple):
    """The results of some batches, but for the arrays."""

    staged: Place  # where the part is to be left
    ids: list[pa.Array]  # of each batch
    ledger: np.ndarray


class Writer(NamedTuple):
    folder: Place
    job: str
    columns: Columns
    pictures: Pictures | None

    def __call__(self, shipment: Shipment, results: Sequence[np.ndarray | Mapping[str, np.ndarray]]) -> None:
        batches = [self._batch(ids, result, shipment.staged) for ids, result in zip(shipment.ids, results, strict=True)]
        shipment.staged.write(encode_part(pa.Table.from_batches(batches), self.job, shipment.ledger))

    def _batch(self, ids: pa.Array, result: np.ndarray | Mapping[str, np.ndarray], staged: Place) -> pa.RecordBatch:
        named = result if isinstance(result, Mapping) else {self.columns.outputs[0]: result}
        rows = {name: named[name][: len(ids)] for name in self.columns.outputs}  # less those that filled the batch
        if self.pictures:
            (images,) = rows.values()
            columns = {
                "image": self._write_pictures(self.pictures, ids, images, staged.parent / f"{staged.name}.image")
            }
        else:
            columns = self.columns.of(rows)
        ids = ids.cast(pa.string()) if ids.type == pa.large_string() else ids
        return pa.RecordBatch.from_arrays([ids, *columns.values()], ["id", *columns])

    def _write_pictures(self, pictures: Pictures, ids: pa.Array, images: np.ndarray, scratch: Place) -> pa.Array:
        """They come before their part, so that every row's file is there."""
        paths = [pictures.path(input_id) for input_id in ids.to_pylist()]
        for path, image in zip(paths, images, strict=True):
            (self.folder / path).replace_with(pictures.encode(image), scratch)
        return texts(paths).cast(pa.string())
