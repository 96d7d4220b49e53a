"""Chooses how many inputs a read task takes, and where its JPEGs are decoded. Both depend on the workers' device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from clserve.errors import InputError
from clserve.images.decoder import ImageDecoder
from clserve.images.encoded import DeferringDecoder
from clserve.jobs.planning.preprocessing import Preprocessing
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.transforms.adapter import AdaptedOp
from clserve.jobs.transforms.batching import BatchReader, ShapeBatcher
from clserve.jobs.transforms.text import GPU_TOKENS, TextBatcher

READ_BYTES = 64 << 20  # a read task stops early here, in case its inputs are larger than the sample
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 8 << 20, 40 << 20  # of a batch or of its result
_JPEG_BATCH_BYTES = 128 << 20  # a GPU decodes a batch's files side by side, so it needs many even if they are large
_MAX_SLOW_ROWS = 64  # for inputs that each take a read task milliseconds
_MAX_FILES, _MAX_ROWS = 256, 2048
_MAX_HOOKED_ROWS = 256  # a hook may be slow, and the rows of a batch go through it in one task
_MAX_TEXTS = 16384  # for a read task to sort by length
_TEXT_BATCH_BYTES, _TEXT_TASK_BYTES = 32 << 20, 256 << 20  # of results, which are large if they are for each token


class Reading(NamedTuple):
    reader: BatchReader
    batch_size: int  # the inputs of a read task, which makes several batches of them if their shapes differ
    batch_bytes: int  # of those inputs and their results
    read_bytes: int  # at which reading stops early
    usual_batch_size: int

    @property
    def batch_rows(self) -> int | None:
        """None if they depend on the texts' lengths."""
        return batcher.max_rows if isinstance(batcher := self.reader.batcher, TextBatcher) else self.batch_size

    def spread(self, inputs_per_task: int) -> "Reading":
        """A small job does not get larger batches than usual, so that every read task has some."""
        size = min(max(_power_of_two(inputs_per_task // 2), self.usual_batch_size), self.batch_size)
        return self._replace(batch_size=size, batch_bytes=self.batch_bytes * size // self.batch_size)


def _power_of_two(limit: int) -> int:
    """The largest within the limit, or 1."""
    return 1 << max(limit, 1).bit_length() - 1


@dataclass(frozen=True)
class ReadingPlanner:
    spec: JobSpec
    source: Source
    preprocessing: Preprocessing
    sample: AdaptedOp
    reader: BatchReader
    batcher: ShapeBatcher

    def plan(self, on_gpu: bool) -> Reading:
        input_bytes, result_bytes = self._row_bytes
        images = self._deferring_decoder(on_gpu)
        jpeg_bytes = self.preprocessing.image_bytes if images and self.preprocessing.is_jpeg else 0
        size = self._batch_size(on_gpu, device_decodes=jpeg_bytes > 0)
        if self.preprocessing.text:
            return self._plan_text(self.preprocessing.text)
        share, input_bytes = input_bytes / max(input_bytes, result_bytes, 1), max(input_bytes, jpeg_bytes)
        read_bytes = max(int(READ_BYTES * share), 2 * size * input_bytes)
        batcher = self.batcher._replace(max_bytes=read_bytes, images=images)
        reader = replace(self.reader, batcher=batcher, preprocess=images or self.reader.preprocess)
        return Reading(reader, size, (input_bytes + result_bytes) * size, read_bytes, self.usual_batch_size())

    def usual_batch_size(self) -> int:
        """For a CPU that reads a disk. Where rows affect each other, results depend on it, so it must not change."""
        spec, fixed_rows = self.spec, self.preprocessing.sample.fixed_rows
        if fixed_rows and spec.batch_size not in (None, fixed_rows):
            raise InputError(f"the model takes batches of exactly {fixed_rows}, but --batch-size is {spec.batch_size}")
        limit = _MAX_SLOW_ROWS if self._reads_files else _MAX_HOOKED_ROWS if spec.preprocess else _MAX_ROWS
        return fixed_rows or spec.batch_size or _power_of_two(min(_CPU_BATCH_BYTES // max(*self._row_bytes, 1), limit))

    def _batch_size(self, on_gpu: bool, device_decodes: bool) -> int:
        """Larger than usual to fill a GPU, or to overlap more of a remote storage's requests."""
        spec, usual, image_bytes = self.spec, self.usual_batch_size(), max(self.preprocessing.image_bytes, 1)
        is_free = self.sample.op.rows_independent and not (self.preprocessing.sample.fixed_rows or spec.batch_size)
        if not is_free or spec.preprocess or spec.tile:
            return usual
        rows = (_GPU_BATCH_BYTES if on_gpu else _CPU_BATCH_BYTES) // max(*self._row_bytes, 1)
        is_remote = self.source.file_per_input and self.source.file_of(0).most_threads > 1
        if not self._reads_files:
            limit = _MAX_ROWS
        elif device_decodes:
            limit = min(_JPEG_BATCH_BYTES // image_bytes, _MAX_FILES)
        elif is_remote or (on_gpu and self.preprocessing.kind != "images"):
            limit = max(min(_CPU_BATCH_BYTES // image_bytes, _MAX_FILES), _MAX_SLOW_ROWS)
        else:
            limit = _MAX_SLOW_ROWS
        return _power_of_two(min(rows, limit))

    @property
    def _row_bytes(self) -> tuple[int, int]:
        """Of the model's input and of its result."""
        rows = self.preprocessing.sample.rows
        return self.sample.input_bytes // rows, self.sample.result_bytes // rows

    @property
    def _reads_files(self) -> bool:
        return self.source.file_per_input or "images" in (self.source.holds, self.preprocessing.kind)

    def _deferring_decoder(self, on_gpu: bool) -> DeferringDecoder | None:
        """A hook's images, and those for tiles, are decoded on the host."""
        decoder, is_forced = self.preprocessing.function, self.spec.decoder == "device"
        if isinstance(decoder, ImageDecoder) and not self.spec.tile and (is_forced or on_gpu):
            return None if self.spec.decoder == "host" else DeferringDecoder(decoder, is_forced)
        return None

    def _plan_text(self, text: TextBatcher) -> Reading:
        row_bytes = self._row_bytes[1]
        token_bytes = max(row_bytes // text.max_length, 1)
        tokens, task_tokens = min(_TEXT_BATCH_BYTES // token_bytes, GPU_TOKENS), _TEXT_TASK_BYTES // token_bytes
        batcher = replace(text, max_tokens=tokens, task_tokens=task_tokens, min_rows=self.batcher.min_rows)
        size = _MAX_SLOW_ROWS if self._reads_files else _MAX_ROWS if self.spec.preprocess else _MAX_TEXTS
        return Reading(
            replace(self.reader, batcher=batcher), size, min(row_bytes * size, _TEXT_TASK_BYTES), READ_BYTES, size
        )
