"""Chooses a job's transforms and batch size from a sample input, so that mistakes show before any worker starts."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

from clserve.errors import InputError
from clserve.jobs.combinations import check_complete
from clserve.jobs.output.manifest import Manifest, version_for
from clserve.jobs.output.writer import Encoding
from clserve.jobs.planning.defaults import with_defaults
from clserve.jobs.planning.encoding import plan_encoding
from clserve.jobs.planning.model import LoadedModel
from clserve.jobs.planning.preprocessing import load_preprocess, plan_preprocessing
from clserve.jobs.planning.sampling import takes_one_row
from clserve.jobs.sources.columns import IMAGE_SIZE
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec, changed_fields
from clserve.jobs.transforms.adapter import AdaptedOp, InputAdapter
from clserve.jobs.transforms.batching import Batcher, BatchReader, RowSchema, ShapeBatcher
from clserve.jobs.transforms.columns import OutputSchema
from clserve.jobs.transforms.text import GPU_TOKENS, TextBatcher

logger = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20  # of a batch or of its result, unless the user gives a batch size
_READ_BYTES = 64 << 20  # a read task stops early here, in case its inputs are larger than the sample
_MAX_FILES, _MAX_ROWS = 64, 2048
_MAX_HOOKED_ROWS = 256  # a hook may be slow, and the rows of a batch go through it in one task
_MAX_TEXTS = 16384  # for a read task to sort by length
_TEXT_BATCH_BYTES, _TEXT_TASK_BYTES = 32 << 20, 256 << 20  # of results, which are large if they are for each token
# The fields that change the results, if they are not at their defaults.
_SETTINGS = {"resize", "crop", "interpolation", "mean", "std", "model_layout", "input_layout", "id_column"}
_SETTINGS |= {"top_k", "images", "image_range", "precision"}
_SETTINGS |= {"crop_offset", "max_side", "letterbox", "softmax", "normalize", "pooling", "argmax"}
_SETTINGS |= {"tile", "overlap", "detect", "threshold", "iou"}


@dataclass(frozen=True)
class JobPlan:
    spec: JobSpec  # with its repository's defaults
    adapter: InputAdapter
    reader: BatchReader
    encoding: Encoding
    batch_size: int  # the inputs of a read task, which makes several batches of them if their shapes differ
    batch_bytes: int  # of those inputs and their results
    read_bytes: int  # at which reading stops early
    sample: int  # the index of an input that can be read
    sample_batch: tuple[RowSchema, int]  # its schema, and a number of rows that the model takes
    manifest: Manifest

    @property
    def batch_rows(self) -> int | None:
        """None if they depend on the texts' lengths."""
        return batcher.max_rows if isinstance(batcher := self.reader.batcher, TextBatcher) else self.batch_size

    @property
    def reads_with_hook(self) -> bool:
        return self.spec.preprocess is not None

    @property
    def writes_with_hook(self) -> bool:
        return self.spec.postprocess is not None

    @property
    def reads_ahead(self) -> bool:
        """A large tiled image keeps a worker busy for long, so a queue of them would only fill the memory."""
        return not self.spec.tile or self.batch_bytes < _READ_BYTES or self.spec.readers is not None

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

    min_rows = fixed_rows or (1 if takes_one_row(adapter, schema, output_schema) else 2)
    is_slow = source.file_per_input or "images" in (source.holds, preprocessing.kind)
    batch_size = _batch_size(spec, max(adapted.input_bytes, adapted.result_bytes) // rows, fixed_rows, is_slow)
    share = adapted.input_bytes / max(adapted.input_bytes, adapted.result_bytes, 1)
    read_bytes = max(int(_READ_BYTES * share), 2 * batch_size * adapted.input_bytes // rows)
    batch_bytes = (adapted.input_bytes + adapted.result_bytes) * batch_size // rows
    settings = _settings(spec, model, source) | described | preprocessing.settings
    if not adapter.op.rows_independent and not fixed_rows:
        logger.warning("%r may mix the rows of a batch, so a result can depend on its neighbours.", model.op.label)
        settings["batch_size"] = batch_size
    batcher: Batcher = ShapeBatcher(preprocessing.one_shape, read_bytes, min_rows)
    if preprocessing.text:
        batcher = _sized_for_results(preprocessing.text, adapted.result_bytes // rows, min_rows)
        batch_size, read_bytes = _MAX_FILES if is_slow else _MAX_ROWS if spec.preprocess else _MAX_TEXTS, _READ_BYTES
        batch_bytes = min(adapted.result_bytes * batch_size // rows, _TEXT_TASK_BYTES)

    keeps_sizes = wants_sizes and preprocessing.has_sizes
    has_metadata = bool(keeps_sizes or encoding.kept or encoding.columns.token_axes)
    reader = BatchReader(preprocessing.function, batcher, source.probes(sample), keeps_sizes, has_metadata)
    settings = json.loads(json.dumps(settings))  # as they will be read back
    manifest = Manifest(
        version=version_for(settings),
        input=source.origin,
        settings=settings,
        columns=output_schema,
        repository=model.repository,
        commit=model.commit,
    )
    sizes = batch_size, batch_bytes, read_bytes
    return JobPlan(spec, adapter, reader, encoding, *sizes, sample, (schema, rows), manifest)


def _output_schema(adapted: AdaptedOp, rows: int, encoding: Encoding) -> OutputSchema:
    output_schema, first = encoding.columns.schema(adapted.outputs, rows), encoding.columns.outputs[0]
    if encoding.images:
        encoding.images.check(first, adapted.outputs[first])
    return output_schema


def _sized_for_results(text: TextBatcher, longest_row_bytes: int, min_rows: int) -> TextBatcher:
    token_bytes = max(longest_row_bytes // text.max_length, 1)
    tokens = min(_TEXT_BATCH_BYTES // token_bytes, GPU_TOKENS)
    return replace(text, max_tokens=tokens, task_tokens=_TEXT_TASK_BYTES // token_bytes, min_rows=min_rows)


def _batch_size(spec: JobSpec, row_bytes: int, fixed_rows: int | None, is_slow: bool) -> int:
    if fixed_rows and spec.batch_size not in (None, fixed_rows):
        raise InputError(f"the model takes batches of exactly {fixed_rows}, but --batch-size is {spec.batch_size}")
    limit = _MAX_FILES if is_slow else _MAX_HOOKED_ROWS if spec.preprocess else _MAX_ROWS
    rows = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), limit)
    return fixed_rows or spec.batch_size or 1 << rows.bit_length() - 1  # a power of two


def _settings(spec: JobSpec, model: LoadedModel, source: Source) -> dict[str, Any]:
    changed = {name: value for name, value in changed_fields(spec).items() if name in _SETTINGS}
    id_type = str(source.ids.type).removeprefix("large_")
    return {"model": model.digest, "inputs": source.holds, "id_type": id_type, **changed, **source.settings()}
