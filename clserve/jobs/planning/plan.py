"""Chooses a job's transforms and batch size from a sample input, so that mistakes show before any batch runs."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from clserve.errors import InputError
from clserve.graph.model import Model, quantizes_dynamically
from clserve.jobs.combinations import check_complete
from clserve.jobs.output.manifest import Manifest, version_for
from clserve.jobs.output.writer import Encoding
from clserve.jobs.planning.defaults import with_defaults
from clserve.jobs.planning.encoding import plan_encoding
from clserve.jobs.planning.model import LoadedModel
from clserve.jobs.planning.preprocessing import load_preprocess, plan_preprocessing
from clserve.jobs.planning.reading import READ_BYTES, Reading, ReadingPlanner
from clserve.jobs.planning.sampling import takes_one_row
from clserve.jobs.sources.columns import IMAGE_SIZE
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec, changed_fields
from clserve.jobs.transforms.adapter import AdaptedOp, InputAdapter
from clserve.jobs.transforms.batching import BatchReader, RowSchema, ShapeBatcher
from clserve.jobs.transforms.columns import OutputSchema
from clserve.ops import Op
from clserve.ops.interface import layers_of

logger = logging.getLogger(__name__)

# The fields that change the results, if they are not at their defaults.
_SETTINGS = {"resize", "crop", "interpolation", "mean", "std", "model_layout", "input_layout", "id_column"}
_SETTINGS |= {"top_k", "images", "image_range", "precision"}
_SETTINGS |= {"crop_offset", "max_side", "letterbox", "softmax", "normalize", "pooling", "argmax"}
_SETTINGS |= {"tile", "overlap", "detect", "threshold", "iou"}


@dataclass(frozen=True)
class JobPlan:
    spec: JobSpec  # with its repository's defaults
    adapter: InputAdapter
    encoding: Encoding
    reading: Reading  # for workers on CPUs
    gpu_reading: Reading
    sample: int  # the index of an input that can be read
    sample_batch: tuple[RowSchema, int]  # its schema, and a number of rows that the model takes
    manifest: Manifest

    @property
    def reads_with_hook(self) -> bool:
        return self.spec.preprocess is not None

    @property
    def writes_with_hook(self) -> bool:
        return self.spec.postprocess is not None

    @property
    def reads_ahead(self) -> bool:
        """A large tiled image keeps a worker busy for long, so a queue of them would only fill the memory."""
        return not self.spec.tile or self.reading.batch_bytes < READ_BYTES or self.spec.readers is not None

    def reading_for(self, on_gpu: bool, inputs_per_task: int) -> Reading:
        return (self.gpu_reading if on_gpu else self.reading).spread(inputs_per_task)

    def adapt(self, expected: OutputSchema, schema: RowSchema, rows: int) -> AdaptedOp:
        """The op for such a batch. Raises `InputError` unless its results have the `expected` schema."""
        adapted = self.adapter.adapt(schema, rows)
        if (found := _output_schema(adapted, rows, self.encoding)) != expected:
            raise InputError(f"its result would be {found}, as dtype and axes, but the output has {expected}")
        return adapted


def make_plan(spec: JobSpec, model: LoadedModel, source: Source) -> JobPlan:
    hook, kind = load_preprocess(spec, model.op, source)
    spec = with_defaults(spec, model, kind)
    check_complete(changed_fields(spec))
    measured = set(IMAGE_SIZE).intersection(spec.keep_columns or ()) - {each.name for each in source.kept_schema or ()}
    wants_sizes = bool(measured or spec.postprocess or spec.detect)
    preprocessing = plan_preprocessing(spec, model.op, source, hook, kind, wants_sizes)
    adapter, sample, schema, rows, fixed_rows = preprocessing.sample
    adapted = adapter.adapt(schema, rows)
    encoding, described = plan_encoding(spec, source, preprocessing)
    output_schema = _output_schema(adapted, rows, encoding)

    keeps_sizes = wants_sizes and preprocessing.has_sizes
    has_metadata = bool(keeps_sizes or encoding.kept or encoding.columns.token_axes)
    min_rows = fixed_rows or (1 if takes_one_row(adapter, schema, output_schema) else 2)
    batcher = ShapeBatcher(preprocessing.one_shape, READ_BYTES, min_rows)
    reader = BatchReader(preprocessing.function, batcher, source.probes(sample), keeps_sizes, has_metadata)
    planner = ReadingPlanner(spec, source, preprocessing, adapted, reader, batcher)
    settings = _settings(spec, model, source) | described | preprocessing.settings
    if not adapter.op.rows_independent:
        _warn_of_mixed_rows(model.op, fixed_rows, spec.batch_size)
        if not fixed_rows:
            settings["batch_size"] = planner.usual_batch_size()
    settings = json.loads(json.dumps(settings))  # as they will be read back
    manifest = Manifest(
        version=version_for(settings),
        input=source.origin,
        settings=settings,
        columns=output_schema,
        repository=model.repository,
        commit=model.commit,
    )
    readings = planner.plan(on_gpu=False), planner.plan(on_gpu=True)
    return JobPlan(spec, adapter, encoding, *readings, sample, (schema, rows), manifest)


def _warn_of_mixed_rows(op: Op, fixed_rows: int | None, batch_size: int | None) -> None:
    if not any(isinstance(each, Model) and quantizes_dynamically(each) for each in layers_of(op)):
        if not fixed_rows:
            logger.warning("%r may mix the rows of a batch, so a result can depend on its neighbours.", op.label)
    elif (fixed_rows or batch_size) != 1:
        logger.warning(
            "%r is dynamically quantized, so each batch has its own scales. A row's result then varies a little with "
            "its neighbours, which change when a job resumes. Static quantization avoids that%s.",
            op.label,
            "" if fixed_rows else ", and so does --batch-size 1",
        )


def _output_schema(adapted: AdaptedOp, rows: int, encoding: Encoding) -> OutputSchema:
    output_schema, first = encoding.columns.schema(adapted.outputs, rows), encoding.columns.outputs[0]
    if encoding.images:
        encoding.images.check(first, adapted.outputs[first])
    return output_schema


def _settings(spec: JobSpec, model: LoadedModel, source: Source) -> dict[str, Any]:
    changed = {name: value for name, value in changed_fields(spec).items() if name in _SETTINGS}
    id_type = str(source.ids.type).removeprefix("large_")
    return {"model": model.digest, "inputs": source.holds, "id_type": id_type, **changed, **source.settings()}
