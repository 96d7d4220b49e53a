"""Tokenizes text, and cuts it into batches of like length.

Each new shape of a batch costs every worker a plan. So rows are padded to a few lengths, and each length has one number
of rows. A task sorts its rows, and fills each batch up with the next shorter ones, so that only its last is not full.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from clserve.errors import InputError
from clserve.jobs.storage import reason
from clserve.jobs.transforms.batching import ReadRequest, RowSchema, StackedRows
from clserve.ops.batches import from_names

IDS, MASK, TYPES, POSITIONS = ROLES = "input_ids", "attention_mask", "token_type_ids", "position_ids"
CPU_TOKENS, GPU_TOKENS = 2048, 32768  # in a batch
_MAX_BATCHES = 64  # of a task
_CHARACTERS_PER_TOKEN = 4  # roughly, to guess when a task has read enough

Text = str | tuple[str, str]


def read_text(row: dict[str, Any]) -> Text:
    text = row["data"]
    if any(not each or each.isspace() for each in (text, row.get("pair", text))):
        raise InputError("the text is empty")
    return (text, row["pair"]) if "pair" in row else text


def padded_length(length: int, on_gpu: bool) -> int:
    """One of four lengths up to each power of two. A GPU gets two, since padding costs it less than planning."""
    octave = 1 << (length - 1).bit_length()
    step = max(octave // 4, 16) if on_gpu else max(octave // 8, 4)
    return -(-length // step) * step


@dataclass(frozen=True, eq=False)
class TextBatcher:
    tokenizer: Any  # a `tokenizers.Tokenizer`, which truncates and does not pad
    inputs: dict[str, tuple[str | None, np.dtype]]  # for each of `ROLES` that the model takes, its name and dtype
    pad_id: int
    max_length: int
    is_length_fixed: bool
    max_tokens: int = GPU_TOKENS  # in a batch, for a model with a large result
    task_tokens: int = _MAX_BATCHES * GPU_TOKENS  # likewise, in all of a task's batches
    min_rows: int = 1
    max_rows: int | None = None

    def schema(self, length: int) -> RowSchema:
        return tuple((name, (length,), dtype) for name, dtype in self.inputs.values())

    def max_batches(self, inputs: int) -> int:
        return min(inputs, _MAX_BATCHES)

    def __call__(
        self, rows: Iterable[tuple[int, Text]], request: ReadRequest, failures: dict[int, str]
    ) -> list[StackedRows]:
        encodings = self._encode(self._take(rows, request), failures)
        positions, tokens = np.array(list(encodings)), [encoding.ids for encoding in encodings.values()]
        lengths = np.fromiter(map(len, tokens), np.int32, len(tokens))
        flat = {IDS: _joined(tokens, lengths)}
        if TYPES in self.inputs:
            flat[TYPES] = _joined((encoding.type_ids for encoding in encodings.values()), lengths)
        starts, order = np.cumsum(lengths) - lengths, np.argsort(-lengths, kind="stable")
        stacks = []
        for first, count, length in itertools.islice(self._cuts(lengths[order], request.on_gpu), request.max_batches):
            own = order[first : first + count]
            padded = np.pad(own, (0, count - len(own)), "edge")
            batch = self._stack(flat, starts[padded], lengths[padded], length)
            stacks.append(StackedRows(positions[own], from_names(batch), lengths[own]))
        return stacks

    def _rows(self, length: int, on_gpu: bool) -> int:
        tokens = min(self.max_tokens, GPU_TOKENS if on_gpu else CPU_TOKENS)
        return max(self.max_rows or tokens // length, self.min_rows)

    def _take(self, rows: Iterable[tuple[int, Text]], request: ReadRequest) -> dict[int, Text]:
        """About as many as fill three quarters of the task's batches."""
        tokens = self._rows(self.max_length, request.on_gpu) * self.max_length * _MAX_BATCHES * 3 // 4
        texts, room = {}, min(tokens, self.task_tokens) * _CHARACTERS_PER_TOKEN
        longest, counts_rows = self.max_length * _CHARACTERS_PER_TOKEN, self.is_length_fixed or self.max_rows
        for position, text in rows:
            texts[position] = text
            characters = len(text) if isinstance(text, str) else len(text[0]) + len(text[1])
            room -= longest if counts_rows or characters > longest else characters
            if room <= 0:
                break
        return texts

    def _encode(self, texts: dict[int, Text], failures: dict[int, str]) -> dict[int, Any]:
        try:
            encodings = dict(zip(texts, self.tokenizer.encode_batch_fast(list(texts.values())), strict=True))
            if all(encodings.values()):
                return encodings
            why = "the text has no tokens"
        except Exception as error:
            why = f"the text cannot be tokenized: {reason(error)}"
        if len(texts) == 1:
            failures |= dict.fromkeys(texts, why)
            return {}
        items, half = list(texts.items()), len(texts) // 2
        return self._encode(dict(items[:half]), failures) | self._encode(dict(items[half:]), failures)

    def _cuts(self, lengths: np.ndarray, on_gpu: bool) -> Iterator[tuple[int, int, int]]:
        """For lengths in descending order: each batch's first row, its number of rows with padding, and its length."""
        first = 0
        while left := max(len(lengths) - first, 0):
            length = padded_length(int(lengths[first]), on_gpu)
            length = self.max_length if self.is_length_fixed else min(length, self.max_length)
            count = self._rows(length, on_gpu)
            while count // 4 >= max(left, self.min_rows):
                count //= 4
            yield first, count, length
            first += count

    def _stack(
        self, flat: dict[str, np.ndarray], starts: np.ndarray, lengths: np.ndarray, length: int
    ) -> dict[str | None, np.ndarray]:
        steps = np.arange(length)
        mask = steps < lengths[:, None]
        arrays = {MASK: mask, POSITIONS: np.broadcast_to(steps, mask.shape)}
        for role, values in flat.items():
            padding = self.pad_id if role == IDS else 0
            arrays[role] = np.where(mask, values.take(starts[:, None] + steps, mode="clip"), padding)
        return {name: arrays[role].astype(dtype, order="C") for role, (name, dtype) in self.inputs.items()}


def _joined(rows: Iterable[list[int]], lengths: np.ndarray) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), np.int32, int(lengths.sum()))
