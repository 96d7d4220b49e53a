"""Finds a sample input that the model takes, and the batch sizes at which it gives a result for each row."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from clserve.errors import Error, InputError
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.storage import reason
from clserve.jobs.storage.outages import Outage
from clserve.jobs.transforms.adapter import InputAdapter
from clserve.jobs.transforms.batching import RowSchema
from clserve.jobs.transforms.columns import OutputSchema

logger = logging.getLogger(__name__)

_MAX_SAMPLES = 100
_MAX_REJECTED = 10
_MAX_OUTAGES = 3

T = TypeVar("T")
_Candidates = Callable[[dict[str, Any]], list[RowSchema]]  # the schemas that a row can be given, best first


class _Rejected(Exception):
    """The model cannot take a row."""


class SampledInput(NamedTuple):
    adapter: InputAdapter
    input: int  # its index in the source
    schema: RowSchema
    rows: int  # a batch size that the model takes
    fixed_rows: int | None  # the same, if it takes no other


def sample_input(spec: JobSpec, source: Source, decode: _Candidates, adapter: InputAdapter) -> SampledInput:
    rows = adapter.declared_rows or 2  # not 1, since an output without a batch axis may start with an axis of 1
    try:
        index, schema = _first_accepted(source, decode, adapter, rows)
    except InputError as error:
        if adapter.declared_rows:
            raise
        try:
            index, schema = _first_accepted(source, decode, adapter, rows := 1)
        except InputError:
            raise error from None

    def unbatched_outputs(count: int) -> list[str]:
        outputs = adapter.adapt(schema, count).outputs
        return [name for name, output in outputs.items() if output.shape[:1] != (count,)]

    # Two sizes, since another axis may happen to be as long as one of them.
    sizes = [rows, rows + 1] if _accepts(adapter, schema, rows + 1) else [rows]
    if not (bad_sizes := [count for count in sizes if unbatched_outputs(count)]):
        return SampledInput(adapter, index, schema, rows, None if len(sizes) > 1 else rows)
    if _accepts(adapter, schema, 1) and (rows == 1 or spec.batch_size == 1 or not unbatched_outputs(1)):
        logger.info("%r gives a result for each input only one at a time, so it gets batches of 1.", adapter.op.label)
        return SampledInput(adapter.with_row_axis(unbatched_outputs(1)), index, schema, 1, 1)
    return SampledInput(adapter, index, schema, bad_sizes[0], None)  # `ColumnEncoder` refuses it, and names the shape


def takes_one_row(adapter: InputAdapter, schema: RowSchema, outputs: OutputSchema) -> bool:
    """Whether a batch of one gives those outputs too. A Squeeze without axes would drop its batch axis."""
    if not _accepts(adapter, schema, 1):
        return False
    one = adapter.adapt(schema, 1).outputs
    return all(one[name].shape[:1] == (1,) and len(one[name].shape) == 1 + axes for name, (_, axes) in outputs.items())


def _accepts(adapter: InputAdapter, schema: RowSchema, rows: int) -> bool:
    with contextlib.suppress(InputError):
        return bool(adapter.adapt(schema, rows))
    return False


def _first_accepted(source: Source, decode: _Candidates, adapter: InputAdapter, rows: int) -> tuple[int, RowSchema]:
    def attempt(row: dict[str, Any]) -> RowSchema:
        errors = []
        for schema in decode(row):
            try:
                adapter.adapt(schema, rows)
                return schema
            except InputError as error:
                errors.append(error)
        raise _Rejected(errors[0])

    return first_usable(source, attempt)


def first_usable(source: Source, attempt: Callable[[dict[str, Any]], T]) -> tuple[int, T]:
    """The index of an input whose row `attempt` raises nothing for, and what it returns."""
    unreadable, rejected, outages = dict[int, str](), dict[int, str](), list[Outage]()
    spread = np.linspace(0, len(source) - 1, _MAX_SAMPLES).astype(np.int64)
    # Each round spans the whole source, since a few rejections end the search, and neighbouring inputs are alike.
    for index in dict.fromkeys(spread.reshape(_MAX_REJECTED, -1).T.ravel().tolist()):
        try:
            (record,) = source.read_task(np.array([index]))()
            if isinstance(record, Exception):
                raise record
            return index, attempt({"id": source.id_of(index), **record.fields})
        except Outage as outage:
            outages.append(outage)  # it may affect only this file
            if len(outages) == _MAX_OUTAGES:
                break
        except ValueError as error:
            unreadable[index] = reason(error)
        except _Rejected as error:
            rejected[index] = str(error)
        if len(rejected) == _MAX_REJECTED:
            break
    if outages and not rejected:
        raise outages[0]
    reasons = rejected or unreadable
    commonest = Counter(reasons.values()).most_common(1)[0][0]
    example = source.id_of(next(index for index in reasons if reasons[index] == commonest))
    tried = len(rejected) + len(unreadable)
    verdict = f"none of the {tried} inputs that were tried can" if tried > 1 else "the input that was tried cannot"
    raise (InputError if rejected else Error)(f"{verdict} be used. For {example!r}: {commonest}")
