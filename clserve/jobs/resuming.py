"""Works out which inputs an output still lacks."""

import logging
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clserve.errors import InputError
from clserve.jobs.output import DAMAGED, MANIFEST
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.manifest import Manifest, read_manifest
from clserve.jobs.output.parts import Contents, encode_rows_of, read_contents
from clserve.jobs.places import Place, reason
from clserve.jobs.sources.source import Source, checksum

logger = logging.getLogger(__name__)

_CHECKED_AT_ONCE = 256


class Resumed(NamedTuple):
    manifest: Manifest
    missing: np.ndarray  # the numbers of the inputs without a result


def resume(folder: Place, lease: Lease, wanted: Manifest, source: Source, redo_changed: bool) -> Resumed:
    """Changes nothing before it is sure that the results there are this job's."""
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
            missing[_finished(contents, source, found.input, lease, redo_changed)] = False
    if manifest != found:
        lease.publish(folder / MANIFEST, manifest.encode())
    return Resumed(manifest, np.flatnonzero(missing))


def _read_parts(parts: list[Place], job: str, lease: Lease) -> dict[Place, Contents]:
    with ThreadPoolExecutor(parts[0].threads) as threads:
        read = dict(zip(parts, threads.map(_contents_or_damage, parts), strict=True))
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
    except (ValueError, zlib.error) as error:
        return error
    except OSError as error:
        part.read()  # Arrow raises this for damage too, which a plain read tells from a store in trouble
        return error


def _finished(
    parts: dict[Place, Contents], source: Source, earlier_origin: str, lease: Lease, redo_changed: bool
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
    touched = np.flatnonzero(is_listed & (ledger["stamp"] != source.stamps[inputs]))
    touched = touched[np.argsort(inputs[touched])]
    changed = touched[_differ(source, inputs[touched], ledger["checksum"][touched])]
    if len(changed):
        example = ids[int(changed[0])].as_py()
        if not redo_changed:
            raise InputError(
                f"{len(changed):,} of the inputs changed after their results were written, such as {example!r}. "
                "Pass --redo-changed to replace those results, or name a new output folder"
            )
        logger.warning("Replacing the results of %d inputs that have changed, such as %r.", len(changed), example)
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


def _differ(source: Source, inputs: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """A copied or touched file has a new stamp, so only its content can tell. One that is gone keeps its result."""
    if len(inputs) > _CHECKED_AT_ONCE:
        logger.info("Comparing %d inputs with what they were, since their files have new times.", len(inputs))
    differ = np.zeros(len(inputs), bool)
    for start in range(0, len(inputs), _CHECKED_AT_ONCE):
        for position, stored in enumerate(source.portion(inputs[start : start + _CHECKED_AT_ONCE])(), start):
            if isinstance(stored, Exception):
                differ[position] = source.stamps[inputs[position]] != 0
            else:
                differ[position] = checksum(stored) != checksums[position]
    return differ


def _keep_only(parts: dict[Place, Contents], keep: np.ndarray, lease: Lease) -> None:
    ends = np.cumsum([len(contents.ledger) for contents in parts.values()])
    for part, rows in zip(parts, np.split(keep, ends[:-1]), strict=True):
        if not rows.any():
            lease.check()
            part.remove()
        elif not rows.all():
            lease.publish(part, encode_rows_of(part, rows))
