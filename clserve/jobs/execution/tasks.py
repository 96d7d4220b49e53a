"""The functions that run as Ray tasks. Every new task process imports this module, so it imports little."""

import functools
import pickle
import time
from typing import TYPE_CHECKING, Any

import ray

from clserve.jobs.sources.source import ReadTask
from clserve.jobs.storage import StoragePath

if TYPE_CHECKING:
    from clserve.jobs.output.parts import PartWriter, WriteTask

_unpickle_once = functools.lru_cache(4)(pickle.loads)


def read(pickled_reader: bytes, task: ReadTask, max_batches: int) -> tuple[Any, ...]:
    """Returns a `ReadReport` for the driver, and then each batch as an object of its own."""
    report, batches = _unpickle_once(pickled_reader)(task, max_batches)
    return report, *batches, *[None] * (max_batches - len(batches))


def write(writer: "PartWriter", task: "WriteTask", results: list[Any]) -> float | OSError:
    """Returns the seconds that it took, or the storage's error. So a raised error means that the task itself failed."""
    started = time.perf_counter()
    arrays = ray.get(results)
    try:
        writer(task, arrays)
    except OSError as error:
        return error
    return time.perf_counter() - started


def sees_files(sample: StoragePath, stat_hash: int, lease_file: StoragePath) -> bool:
    """Whether this node has the driver's own input and output, rather than none or a copy."""
    return sample.stat_hash() == stat_hash and lease_file.kind() == "file"
