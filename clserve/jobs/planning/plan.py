"""Chooses a job's transforms and batch size from a sample input, so that mistakes show before any worker starts."""

import hashlib
import json
import logging
from dataclasses import dataclass
from typing import Any

from clserve.errors import InputError
from clserve.jobs.output.manifest import Manifest
from clserve.jobs.planning.model import LoadedModel, load_labels
from clserve.jobs.planning.sampling import sample_input, takes_one_row
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.transforms.adapter import AdaptedOp, InputAdapter
from clserve.jobs.transforms.batching import BatchReader, RowSchema
from clserve.jobs.transforms.columns import ColumnEncoder, OutputSchema
from clserve.jobs.transforms.decoding import ArrayDecoder, Decoder, ImageDecoder
from clserve.jobs.transforms.geometry import Geometry
from clserve.jobs.transforms.image_files import ImageEncoder
from clserve.ops.interface import takes_doubles

logger = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20  # of a batch or of its result, unless the user gives a batch size
_READ_BYTES = 64 << 20  # a read task stops early here, in case its inputs are larger than the sample
_MAX_FILES, _MAX_ROWS = 64, 2048
_ORDERS = {("NHWC", "NCHW"): (0, 3, 1, 2), ("NCHW", "NHWC"): (0, 2, 3, 1)}
# The fields that change the results, if they are not at their defaults.
_SETTINGS = {"resize", "crop", "interpolation", "mean", "std", "model_layout", "input_layout", "id_column"}
_SETTINGS |= {"top_k", "images", "image_range", "precision"}
_SETTINGS |= {"crop_offset", "max_side", "letterbox", "softmax", "normalize", "pooling", "argmax"}


@dataclass(frozen=True)
class JobPlan:
    adapter: InputAdapter
    reader: BatchReader
    columns: ColumnEncoder
    images: ImageEncoder | None
    batch_size: int
    batch_bytes: int  # of a batch and its result
    sample: int  # the index of an input that can be read
    manifest: Manifest

    def adapt(self, expected: OutputSchema, schema: RowSchema, rows: int) -> AdaptedOp:
        """The op for such a batch. Raises `InputError` unless its results have the `expected` schema."""
        rows = self.reader.fixed_rows or max(rows, self.reader.min_rows)
        adapted = self.adapter.adapt(schema, rows)
        if (found := _output_schema(adapted, rows, self.columns, self.images)) != expected:
            raise InputError(f"its result would be {found}, as dtype and axes, but the output has {expected}")
        return adapted


def make_plan(spec: JobSpec, model: LoadedModel, source: Source) -> JobPlan:
    is_images = source.holds == "images"
    if not is_images and (spec.resize or spec.crop or spec.max_side or spec.letterbox):
        raise InputError("--max-side, --letterbox, --resize and --crop are for images, but the input is arrays")
    adapter = InputAdapter(spec, model.op, is_images)
    decoder: Decoder
    if is_images:
        decoder = ImageDecoder(Geometry.of_job(spec), spec.interpolation, spec.max_pixels)
    else:
        decoder = ArrayDecoder(adapter.row_shapes, source.one_shape, takes_doubles(model.op))
    adapter, sample, schema, rows, fixed_rows = sample_input(spec, source, decoder, adapter)
    adapted = adapter.adapt(schema, rows)
    if isinstance(decoder, ImageDecoder):
        decoder = decoder._replace(channels=schema[0][1][-1])

    columns = _columns(spec, adapted, adapter)
    images = ImageEncoder(spec.images, *spec.image_range, adapter.layout == "NHWC") if spec.images else None
    output_schema = _output_schema(adapted, rows, columns, images)
    min_rows = 1 if fixed_rows or takes_one_row(adapter, schema, output_schema) else 2
    batch_size = _batch_size(spec, source, max(adapted.input_bytes, adapted.result_bytes) // rows, fixed_rows)
    share = adapted.input_bytes / max(adapted.input_bytes, adapted.result_bytes, 1)
    max_bytes = max(int(_READ_BYTES * share), 2 * batch_size * adapted.input_bytes // rows)

    settings = _settings(spec, model, source, columns)
    if not adapter.op.rows_independent and not fixed_rows:
        logger.warning("%r may mix the rows of a batch, so a result can depend on its neighbours.", model.op.label)
        settings["batch_size"] = batch_size
    reader = BatchReader(decoder, source.probes(sample), max_bytes, fixed_rows, min_rows)
    batch_bytes = (adapted.input_bytes + adapted.result_bytes) * batch_size // rows
    manifest = Manifest(input=source.origin, settings=settings, columns=output_schema)
    return JobPlan(adapter, reader, columns, images, batch_size, batch_bytes, sample, manifest)


def _columns(spec: JobSpec, adapted: AdaptedOp, adapter: InputAdapter) -> ColumnEncoder:
    outputs = tuple(adapted.outputs)
    if (spec.top_k or spec.images) and len(outputs) > 1:
        raise InputError(f"--top-k and --images take one output. Choose it from {list(outputs)} with --outputs")
    order = _ORDERS.get((adapter.layout, spec.model_layout), (0, 1, 2, 3))
    return ColumnEncoder(outputs, order, spec.top_k, None if spec.labels is None else load_labels(spec.labels))


def _output_schema(adapted: AdaptedOp, rows: int, columns: ColumnEncoder, images: ImageEncoder | None) -> OutputSchema:
    output_schema = columns.schema(adapted.outputs, rows)
    if images:
        images.check(columns.outputs[0], adapted.outputs[columns.outputs[0]].shape)
    return output_schema


def _batch_size(spec: JobSpec, source: Source, row_bytes: int, fixed_rows: int | None) -> int:
    if fixed_rows and spec.batch_size not in (None, fixed_rows):
        raise InputError(f"the model takes batches of exactly {fixed_rows}, but --batch-size is {spec.batch_size}")
    limit = _MAX_FILES if source.file_per_input or source.holds == "images" else _MAX_ROWS
    rows = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), limit)
    return fixed_rows or spec.batch_size or 1 << rows.bit_length() - 1  # a power of two


def _settings(spec: JobSpec, model: LoadedModel, source: Source, columns: ColumnEncoder) -> dict[str, Any]:
    changed = {name: value for name, value in spec if name in _SETTINGS and value != JobSpec.model_fields[name].default}
    settings = {
        "model": model.digest,
        "inputs": source.holds,
        "id_type": str(source.ids.type).removeprefix("large_"),
        "outputs": columns.outputs,
        **changed,
        **source.settings(),
    }
    if spec.pooling and spec.outputs and spec.outputs != columns.outputs:
        settings["pooled_output"] = spec.outputs
    if columns.labels is not None:
        settings["labels"] = hashlib.sha256(json.dumps(columns.labels).encode()).hexdigest()
    return dict(json.loads(json.dumps(settings)))  # as they will be read back
