"""What runs as Ray tasks. Each new process imports this, so it imports little."""

import time
from typing import TYPE_CHECKING, Any

import ray

from clserve.jobs.places import Place
from clserve.jobs.reading import Reader
from clserve.jobs.sources.source import Portion

if TYPE_CHECKING:
    from clserve.jobs.output.writing import Shipment, Writer


def read(reader: Reader, portion: Portion, most_batches: int) -> tuple[Any, ...]:
    """A report for the driver, and then each batch as an object of its own."""
    reading, batches = reader(portion, most_batches)
    return reading, *batches, *[None] * (most_batches - len(batches))


def write(writer: "Writer", shipment: "Shipment", results: list[Any]) -> float | OSError:
    """The seconds that it took. The file system's refusal is returned, so that whatever is raised is worth a retry."""
    started = time.perf_counter()
    arrays = ray.get(results)
    try:
        writer(shipment, arrays)
    except OSError as error:
        return error
    return time.perf_counter() - started


def look(sample: Place, stamp: int, marker: Place) -> bool:
    """Whether this node has the driver's own input and output, rather than none or a copy."""
    return sample.stamp() == stamp and marker.kind() == "file"
