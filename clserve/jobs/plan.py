"""Tries a job on a sample of its inputs, so that mistakes show before any worker starts."""

import hashlib
import json
import logging
from dataclasses import dataclass
from typing import Any

from clserve.errors import InputError
from clserve.jobs.decoding import ArrayDecoder, ImageDecoder
from clserve.jobs.fitting import Fit, Fitter
from clserve.jobs.model import Loaded, load_labels
from clserve.jobs.output.columns import Columns, Signature
from clserve.jobs.output.manifest import Manifest
from clserve.jobs.output.pictures import Pictures
from clserve.jobs.reading import Form, Reader
from clserve.jobs.sources.files import Files
from clserve.jobs.sources.npy import NpyRows
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.trial import takes_one_row, try_model
from clserve.specs.problems import suggestion

logger = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20  # of a batch or of its result, unless the user gives a batch size
_READ_BYTES = 64 << 20  # at which a read ends early, since its inputs are larger than the sample
_MOST_FILES, _MOST_ROWS = 64, 2048
_ORDERS = {("NHWC", "NCHW"): (0, 3, 1, 2), ("NCHW", "NHWC"): (0, 2, 3, 1)}
# The fields that change the results, if they are not at their defaults.
_SETTINGS = {"resize", "crop", "interpolation", "mean", "std", "model_layout", "input_layout", "id_column"}
_SETTINGS |= {"top_k", "images", "image_range", "precision"}


@dataclass(frozen=True)
class Plan:
    fitter: Fitter
    reader: Reader
    columns: Columns
    pictures: Pictures | None
    batch_size: int
    batch_bytes: int  # with its result
    sample: int  # an input that can be read
    manifest: Manifest

    def fit(self, form: Form, rows: int, signature: Signature) -> Fit:
        """Raises `InputError` unless such a batch gives results that go with the output's others."""
        rows = self.reader.fixed_rows or max(rows, self.reader.min_rows)
        fit = self.fitter.fit(form, rows)
        if (found := _signature(fit, rows, self.columns, self.pictures)) != signature:
            raise InputError(f"its result would be {found}, as dtype and axes, but the output has {signature}")
        return fit


def make_plan(spec: JobSpec, model: Loaded, source: Source) -> Plan:
    images = source.holds == "images"
    if not images and (spec.resize or spec.crop):
        raise InputError("--resize and --crop are for images, but the input is arrays")
    fitter = Fitter(spec, model.op, images)
    decoder: ImageDecoder | ArrayDecoder
    if images:
        decoder = ImageDecoder(spec.resize, spec.crop, spec.interpolation, spec.max_pixels)
    else:
        decoder = ArrayDecoder(fitter.row_shapes, isinstance(source, NpyRows), model.op._takes_doubles)
    fitter, sample, form, rows, fixed_rows = try_model(spec, source, decoder, fitter)
    fit = fitter.fit(form, rows)
    if isinstance(decoder, ImageDecoder):
        decoder = decoder._replace(channels=form[0][1][-1])

    columns = _columns(spec, fit, fitter)
    pictures = Pictures(spec.images, *spec.image_range, fitter.layout == "NHWC") if spec.images else None
    signature = _signature(fit, rows, columns, pictures)
    min_rows = 1 if fixed_rows or takes_one_row(fitter, form, signature) else 2
    batch_size = _batch_size(spec, source, max(fit.input_bytes, fit.result_bytes) // rows, fixed_rows)
    share = fit.input_bytes / max(fit.input_bytes, fit.result_bytes, 1)
    most_bytes = max(int(_READ_BYTES * share), 2 * batch_size * fit.input_bytes // rows)

    settings = _settings(spec, model, source, columns)
    if not fitter.op.rows_independent and not fixed_rows:
        logger.warning("%r may mix the rows of a batch, so a result can depend on its neighbours.", model.op.label)
        settings["batch_size"] = batch_size
    return Plan(
        fitter,
        Reader(decoder, most_bytes, fixed_rows, min_rows),
        columns,
        pictures,
        batch_size,
        (fit.input_bytes + fit.result_bytes) * batch_size // rows,
        sample,
        Manifest(input=source.origin, settings=settings, columns=signature),
    )


def _columns(spec: JobSpec, fit: Fit, fitter: Fitter) -> Columns:
    outputs = tuple(dict.fromkeys(spec.outputs or fit.outputs))
    for name in outputs:
        if name not in fit.outputs:
            raise InputError(f"the model has no output {name!r}. {suggestion(name, fit.outputs)}")
    if (spec.top_k or spec.images) and len(outputs) > 1:
        raise InputError(f"--top-k and --images take one output. Choose it from {list(outputs)} with --outputs")
    order = _ORDERS.get((fitter.layout, spec.model_layout), (0, 1, 2, 3))
    return Columns(outputs, order, spec.top_k, None if spec.labels is None else load_labels(spec.labels))


def _signature(fit: Fit, rows: int, columns: Columns, pictures: Pictures | None) -> Signature:
    signature = columns.signature(fit.outputs, rows)
    if pictures:
        pictures.check(columns.outputs[0], fit.outputs[columns.outputs[0]].shape)
    return signature


def _batch_size(spec: JobSpec, source: Source, row_bytes: int, fixed_rows: int | None) -> int:
    if fixed_rows and spec.batch_size not in (None, fixed_rows):
        raise InputError(f"the model takes batches of exactly {fixed_rows}, but --batch-size is {spec.batch_size}")
    most = _MOST_FILES if isinstance(source, Files) or source.holds == "images" else _MOST_ROWS
    fitting = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), most)
    return fixed_rows or spec.batch_size or 1 << fitting.bit_length() - 1


def _settings(spec: JobSpec, model: Loaded, source: Source, columns: Columns) -> dict[str, Any]:
    changed = {name: value for name, value in spec if name in _SETTINGS and value != JobSpec.model_fields[name].default}
    settings = {
        "model": model.digest,
        "inputs": source.holds,
        "id_type": str(source.ids.type).removeprefix("large_"),
        "outputs": columns.outputs,
        **changed,
    }
    if input_columns := getattr(source, "columns", None):
        settings["input_column"] = list(input_columns.values())
    if columns.labels is not None:
        settings["labels"] = hashlib.sha256(json.dumps(columns.labels).encode()).hexdigest()
    return dict(json.loads(json.dumps(settings)))  # as they will be read back
