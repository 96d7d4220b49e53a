"""Finds an input that the model takes, and the batch sizes for which it gives a result for each row."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from clserve.errors import Error, InputError
from clserve.jobs.decoding import MODES, ArrayDecoder, ImageDecoder
from clserve.jobs.fitting import Fitter
from clserve.jobs.output.columns import Signature
from clserve.jobs.places import reason
from clserve.jobs.places.outages import Outage
from clserve.jobs.reading import Form, form_of
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec

logger = logging.getLogger(__name__)

_MOST_SAMPLES = 100
_MOST_MISFITS = 10
_MOST_OUTAGES = 3


class Trial(NamedTuple):
    fitter: Fitter
    sample: int  # an input that can be read
    form: Form
    rows: int  # a batch size that fits
    fixed_rows: int | None  # the same, if no other does


def try_model(spec: JobSpec, source: Source, decode: ImageDecoder | ArrayDecoder, fitter: Fitter) -> Trial:
    rows = fitter.declared_rows or 2  # not 1, which an output without a row for each input might have too
    try:
        sample, form = _first_fit(source, decode, fitter, rows)
    except InputError as error:
        if fitter.declared_rows:
            raise
        try:
            sample, form = _first_fit(source, decode, fitter, rows := 1)
        except InputError:
            raise error from None

    def without_rows(count: int) -> list[str]:
        outputs = fitter.fit(form, count).outputs
        return [name for name in spec.outputs or outputs if name in outputs and outputs[name].shape[:1] != (count,)]

    # Two sizes, since another axis may happen to be as long as one of them.
    sizes = [rows, rows + 1] if _takes(fitter, form, rows + 1) else [rows]
    if not (misfits := [count for count in sizes if without_rows(count)]):
        return Trial(fitter, sample, form, rows, None if len(sizes) > 1 else rows)
    if _takes(fitter, form, 1) and (rows == 1 or spec.batch_size == 1 or not without_rows(1)):
        logger.info("%r gives a result for each input only one at a time, so it gets batches of 1.", fitter.op.label)
        return Trial(fitter.with_row_axis(without_rows(1)), sample, form, 1, 1)
    return Trial(fitter, sample, form, misfits[0], None)  # which the output's columns refuse, with the shape


def takes_one_row(fitter: Fitter, form: Form, signature: Signature) -> bool:
    """A Squeeze without axes drops the batch axis of a batch of one."""
    if not _takes(fitter, form, 1):
        return False
    single = fitter.fit(form, 1).outputs
    return all(
        single[name].shape[:1] == (1,) and len(single[name].shape) == 1 + axes for name, (_, axes) in signature.items()
    )


def _takes(fitter: Fitter, form: Form, rows: int) -> bool:
    with contextlib.suppress(InputError):
        return bool(fitter.fit(form, rows))
    return False


def _first_fit(source: Source, decode: ImageDecoder | ArrayDecoder, fitter: Fitter, rows: int) -> tuple[int, Form]:
    unreadable, misfits = dict[int, str](), dict[int, str]()
    outages = list[Outage]()
    spread = np.linspace(0, len(source) - 1, _MOST_SAMPLES).astype(np.int64)
    # In rounds that each cross the whole list, since a few misfits end the search, and neighbours are alike.
    for number in dict.fromkeys(spread.reshape(_MOST_MISFITS, -1).T.ravel().tolist()):
        try:
            (stored,) = source.portion(np.array([number]))()
            if isinstance(stored, Exception):
                raise stored
            forms = list(_variants(form_of(decode(stored)), decode))
        except Outage as outage:
            outages.append(outage)  # it may be only this file's
            if len(outages) == _MOST_OUTAGES:
                break
            continue
        except ValueError as error:
            unreadable[number] = reason(error)
            continue
        for form in forms:
            try:
                fitter.fit(form, rows)
                return number, form
            except InputError as error:
                misfits.setdefault(number, str(error))
        if len(misfits) == _MOST_MISFITS:
            break
    if outages and not misfits:
        raise outages[0]
    reasons = misfits or unreadable
    commonest = Counter(reasons.values()).most_common(1)[0][0]
    example = source.ids[next(number for number in reasons if reasons[number] == commonest)].as_py()
    tried = f"{len(misfits) + len(unreadable)} inputs that were tried"
    raise (InputError if misfits else Error)(f"none of the {tried} can be used. For {example!r}: {commonest}")


def _variants(form: Form, decoder: ImageDecoder | ArrayDecoder) -> Iterator[Form]:
    """An image can be given as many channels as the model takes."""
    if isinstance(decoder, ArrayDecoder):
        yield form
    else:
        ((name, shape, dtype),) = form
        yield from (((name, (*shape[:2], channels), dtype),) for channels in MODES)
