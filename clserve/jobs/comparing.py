"""Finds out whether inputs with a new stamp have changed. A copied or touched file has one too."""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence

import numpy as np

from clserve.jobs.places import Place
from clserve.jobs.places.outages import map_with_retries
from clserve.jobs.progress import show_progress
from clserve.jobs.sources.access import AccessError, guarded
from clserve.jobs.sources.source import Source, checksum

logger = logging.getLogger(__name__)

PENDING, SAME, CHANGED, UNREADABLE = range(4)
_FEWEST_ANNOUNCED = 256
_THREADS = min(max(os.cpu_count() or 1, 4), 16)  # reading and checksums release the GIL


def compare(
    source: Source,
    inputs: np.ndarray,
    checksums: np.ndarray,
    states: np.ndarray,
    probes: Sequence[Place],
    progress: bool,
) -> None:
    """Settles each of `states` that is pending, in place, so that an interrupted caller has those so far."""
    pending, stopped = np.flatnonzero(states == PENDING), threading.Event()
    if not len(pending):
        return

    def settle(positions: np.ndarray) -> None:
        positions = positions[states[positions] == PENDING]  # a retry goes on from where it failed
        for position, stored in zip(positions, guarded(source.portion(inputs[positions]), probes), strict=True):
            if isinstance(stored, Exception):
                states[position] = UNREADABLE if isinstance(stored, AccessError) else CHANGED
            else:
                states[position] = SAME if checksum(stored) == checksums[position] else CHANGED
            if stopped.is_set():
                return

    def counts() -> tuple[int, int]:
        return len(pending) - int(np.count_nonzero(states == PENDING)), 0

    with contextlib.ExitStack() as held:
        held.callback(stopped.set)
        if announced := len(pending) > _FEWEST_ANNOUNCED:
            logger.info("Comparing %d inputs with what they were, since their files have new times.", len(pending))
        tick = held.enter_context(show_progress(len(pending), counts)) if progress and announced else lambda: None
        chunks = np.split(pending, source.cuts(inputs[pending]))
        for _ in map_with_retries("read the input", settle, chunks, _THREADS, tick):
            pass
