"""Works out which inputs an output still lacks."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clserve.errors import InputError
from clserve.jobs.comparing import CHANGED, PENDING, SAME, UNREADABLE, compare
from clserve.jobs.footers import PARQUET_ERRORS
from clserve.jobs.output import DAMAGED, MANIFEST
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.manifest import Manifest, read_manifest
from clserve.jobs.output.parts import Contents, encode_rows_of, read_contents
from clserve.jobs.output.verified import find_verified, save_verified
from clserve.jobs.places import Place, reason
from clserve.jobs.places.outages import is_storage_error, map_with_retries, retry
from clserve.jobs.sources.source import Source

logger = logging.getLogger(__name__)

_KEEPING_UNREADABLE = "Keeping the results of %d inputs that cannot be read now, such as %r."


class Resumed(NamedTuple):
    manifest: Manifest
    missing: np.ndarray  # the numbers of the inputs without a result


def resume(
    folder: Place,
    lease: Lease,
    wanted: Manifest,
    source: Source,
    probes: Sequence[Place],
    *,
    redo_changed: bool,
    progress: bool,
) -> Resumed:
    """Changes nothing before it is sure that the results there are this job's. Safe to repeat after an outage."""
    found = read_manifest(folder)
    parts = [folder / name for name in sorted(folder.names()) if name.endswith(".parquet") and name[0] not in "._"]
    manifest, missing = wanted, np.ones(len(source), bool)
    if found and parts:
        if differences := found.differences(wanted):
            raise InputError(
                f"{folder} holds the results of another job: {'; '.join(differences)}. "
                "Name a new output folder, or remove this one"
            )
        manifest = found.model_copy(update={"input": wanted.input})
        if contents := _read_parts(parts, found.job, lease):
            find_changed = partial(_find_changed, folder, lease, source, probes, redo_changed, progress)
            missing[_finished(contents, source, found.input, lease, find_changed)] = False
    if manifest != found:
        lease.publish(folder / MANIFEST, manifest.encode())
    return Resumed(manifest, np.flatnonzero(missing))


def _read_parts(parts: list[Place], job: str, lease: Lease) -> dict[Place, Contents]:
    each = map_with_retries(f"read {parts[0].parent}", _contents_or_damage, parts, parts[0].threads)
    read = dict(zip(parts, each, strict=True))
    for part, contents in read.items():
        if not (contents.job == job if isinstance(contents, Contents) else part.name.startswith("part-")):
            raise InputError(f"{part} was not written by this job. Move it out of the output folder")
    for part, contents in read.items():
        if isinstance(contents, Exception):
            logger.warning("Moving %s to %s/, and doing its inputs again: %s", part, DAMAGED, reason(contents))
            (part.parent / DAMAGED).make_folder()
            lease.commit(part, part.parent / DAMAGED / part.name)
    return {part: contents for part, contents in read.items() if isinstance(contents, Contents)}


def _contents_or_damage(part: Place) -> Contents | Exception:
    try:
        return read_contents(part)
    except PARQUET_ERRORS as error:
        if is_storage_error(error):
            raise
        return error


def _finished(
    parts: dict[Place, Contents],
    source: Source,
    earlier_origin: str,
    lease: Lease,
    find_changed: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """The inputs that have a result, and are still what it was computed from."""
    kind = source.ids.type
    ids = pa.chunked_array([chunk.cast(kind) for contents in parts.values() for chunk in contents.ids.chunks], kind)
    ledger = np.concatenate([contents.ledger for contents in parts.values()])
    inputs = np.nan_to_num(pc.index_in(ids, value_set=source.ids).to_numpy(), nan=-1).astype(np.int64)
    is_listed = inputs >= 0
    _check_each_is_there_once(parts, inputs, source)
    if unlisted := len(inputs) - int(is_listed.sum()):
        example = ids[int(np.argmin(is_listed))].as_py()
        if earlier_origin != source.origin:
            raise InputError(
                f"the output holds results for {earlier_origin}, such as {example!r}, which {source.origin} does not "
                "have. Name a new output folder"
            )
        logger.warning("Keeping the results of %d inputs that are no longer there, such as %r.", unlisted, example)
    stamps = source.stamps[inputs]
    if (gone := is_listed & (stamps == 0)).any():
        logger.warning(_KEEPING_UNREADABLE, gone.sum(), ids[int(np.argmax(gone))].as_py())
    touched = np.flatnonzero(is_listed & (ledger["stamp"] != stamps) & ~gone)
    touched = touched[np.argsort(inputs[touched])]
    changed = touched[find_changed(inputs[touched], ledger["checksum"][touched])]
    if len(changed):
        keep = np.ones(len(inputs), bool)
        keep[changed] = False
        _keep_only(parts, keep, lease)
        is_listed &= keep
    return np.asarray(inputs[is_listed])


def _check_each_is_there_once(parts: dict[Place, Contents], inputs: np.ndarray, source: Source) -> None:
    """No run writes a row twice, but parts can be copied, or brought back from a backup."""
    counts = np.bincount(inputs[inputs >= 0], minlength=1)
    if counts[number := int(counts.argmax())] > 1:
        ends = np.cumsum([len(contents.ledger) for contents in parts.values()])
        first, second = (list(parts)[n] for n in np.searchsorted(ends, np.flatnonzero(inputs == number)[:2], "right"))
        raise InputError(
            f"the output has {int((counts > 1).sum()):,} of the inputs more than once, such as "
            f"{source.ids[number].as_py()!r} in {first} and {second.name}. Remove one of those, and run this again"
        )


def _find_changed(
    folder: Place,
    lease: Lease,
    source: Source,
    probes: Sequence[Place],
    redo_changed: bool,
    progress: bool,
    inputs: np.ndarray,
    checksums: np.ndarray,
) -> np.ndarray:
    """Which of the inputs no longer have those checksums. The others are recorded, and so not read again."""
    known = find_verified(folder, source, inputs, checksums)
    states = np.where(known, SAME, PENDING).astype(np.int8)

    def save() -> None:
        if ((same := states == SAME) != known).any():
            save_verified(folder, lease, source, inputs[same], checksums[same])

    def count_and_example(state: int) -> tuple[int, object]:
        return int((states == state).sum()), source.ids[int(inputs[np.argmax(states == state)])].as_py()

    try:
        compare(source, inputs, checksums, states, probes, progress)
    except BaseException:
        with contextlib.suppress(Exception):
            save()
        raise
    if (changed := states == CHANGED).any():
        count, example = count_and_example(CHANGED)
        if not redo_changed:
            raise InputError(
                f"{count:,} of the inputs changed after their results were written, such as {example!r}. "
                "Pass --redo-changed to replace those results, or name a new output folder"
            )
        logger.warning("Replacing the results of %d inputs that have changed, such as %r.", count, example)
    if (states == UNREADABLE).any():
        logger.warning(_KEEPING_UNREADABLE, *count_and_example(UNREADABLE))
    retry(f"write to {folder}", save)
    return np.asarray(changed)


def _keep_only(parts: dict[Place, Contents], keep: np.ndarray, lease: Lease) -> None:
    ends = np.cumsum([len(contents.ledger) for contents in parts.values()])
    for part, rows in zip(parts, np.split(keep, ends[:-1]), strict=True):
        if not rows.any():
            lease.check()
            part.remove()
        elif not rows.all():
            lease.publish(part, encode_rows_of(part, rows))
