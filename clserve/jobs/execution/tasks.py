"""The functions that run as Ray tasks. Every new task process imports this module, so it imports little."""

import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

import cachetools
import ray

from clserve.jobs.storage import StoragePath

if TYPE_CHECKING:
    from clserve.jobs.output.writer import WriteReport, WriteTask
    from clserve.jobs.transforms.batching import ReadRequest


class TaskBody(NamedTuple):
    """A job's reader or writer, which may hold a tokenizer or a hook's data. Each process loads it once."""

    key: str
    pickled: Any  # bytes, or an `ObjectRef` to many


@cachetools.cached(cachetools.LRUCache(4), key=lambda body: body.key)
def _load(body: TaskBody) -> Any:
    return pickle.loads(body.pickled if isinstance(body.pickled, bytes) else ray.get(body.pickled))


def read(reader: TaskBody, request: "ReadRequest", max_objects: int) -> tuple[Any, ...]:
    """Returns a `ReadReport` for the driver, and then each batch and its metadata as objects of their own."""
    report, objects = _load(reader)(request)
    return report, *objects, *[None] * (max_objects - len(objects))


def write(writer: TaskBody, task: "WriteTask", refs: list[Any]) -> "WriteReport | OSError":
    """Returns the storage's error too. So a raised error means that the task itself failed."""
    objects = ray.get(refs)
    try:
        report: WriteReport = _load(writer)(task, objects)
    except OSError as error:
        return error
    return report


def sees_files(sample: StoragePath, stat_hash: int, lease_file: StoragePath) -> bool:
    """Whether this node has the driver's own input and output, rather than none or a copy."""
    return sample.stat_hash() == stat_hash and lease_file.kind() == "file"
