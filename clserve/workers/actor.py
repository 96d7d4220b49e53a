"""What runs in a worker's process: one engine, shared by the few threads that Ray calls it on."""

import os
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import ray

from clserve.cluster.gpu_masks import gpu_masks
from clserve.cluster.ray_internals import gpu_position
from clserve.errors import DeviceError
from clserve.kernels.target import Precision
from clserve.ops.base import Op, each
from clserve.ops.batches import Batch, as_batch, row_count
from clserve.runtime.devices import devices, limit_cpu_threads
from clserve.workers import trays
from clserve.workers.heartbeat import Progress, ProgressRecord
from clserve.workers.messages import Report, Request, Worker, portable, timed_out
from clserve.workers.placement import Seat, choose_device
from clserve.workers.recent import Recent
from clserve.workers.stopwatch import Overdue, Stopwatch

if TYPE_CHECKING:
    from clserve.runtime.engine import Engine, PreparedCall

HEARTBEAT_SECONDS = 1.0
OPS_KEPT = 32
OP_BYTES_KEPT = 512 << 20  # in each worker, and once in the object store


class EngineActor:
    """Failures are returned, never raised: an exception from a call always means that the worker is lost."""

    _engine: "Engine"

    def __init__(self) -> None:
        self._ops = Recent[Op](OPS_KEPT, OP_BYTES_KEPT)
        self._stopwatch = Stopwatch()
        self._progress = ProgressRecord()
        self._trays = trays.Attached()

    def open(self, seat: Seat, precision: Precision) -> Worker | Exception:
        try:
            if seat.threads is not None:
                limit_cpu_threads(seat.threads)
            if seat.gpus:
                os.environ.update(gpu_masks(os.environ, str(ray.get_gpu_ids()[0]), gpu_position()))
            from clserve.runtime.engine import Engine

            device = choose_device(seat, devices(), ray.get_gpu_ids())
            self._engine = Engine(device, precision)
        except Exception as error:
            return portable(error)
        return Worker(device, ray.get_runtime_context().get_node_id(), os.getpid())

    def watch(self) -> Overdue | Progress:
        """Always pending, so that the pool learns at once of a death or of a batch past its timeout."""
        return self._stopwatch.wait_for_overdue(HEARTBEAT_SECONDS) or self._progress.read()

    def run(self, request: Request, batch: Any) -> tuple[Report, Batch | trays.Parcel | None]:
        if not isinstance(batch, trays.Parcel):
            return self._run(request, batch)
        try:
            memory = self._trays.attach(batch)
        except OSError as error:
            return Report(error=portable(error)), None
        report, result = self._run(request, trays.view(memory, batch))
        return report, None if result is None else trays.put(memory, batch, result) or result

    def _run(self, request: Request, batch: Any) -> tuple[Report, Batch | None]:
        arrived = time.perf_counter()
        try:
            op = self._ops.get(request.fingerprint, lambda: ray.get(request.op_ref), request.op_bytes)
            batch = as_batch(op, batch if request.batch_ref is None else ray.get(request.batch_ref))
            rows = row_count(batch)
        except ray.exceptions.RayTaskError as error:
            return Report(error=portable(error.cause)), None
        except Exception as error:
            return Report(error=portable(error)), None
        with self._progress.working():
            try:
                call = self._engine.prepare(op, batch, request.layout)
            except Exception as error:
                return Report(error=portable(error), rows=rows), None
            shapes = (request.fingerprint, request.layout, *((x.shape, x.dtype) for x in each(batch)))
            return self._execute(request, call, shapes, rows, arrived)

    def _execute(
        self, request: Request, call: "PreparedCall", shapes: Hashable, rows: int, arrived: float
    ) -> tuple[Report, Batch | None]:
        def on_start() -> None:
            self._stopwatch.start(request.number, request.timeout)
            self._progress.start(request.number, shapes, compiled=call.compile_seconds > 0)

        try:
            outcome = self._engine.execute(call, on_start)
        except DeviceError as error:
            return Report(error=portable(error), fault="device", rows=rows), None
        except Exception as error:
            return Report(error=portable(error), rows=rows), None
        finally:
            self._stopwatch.stop(request.number)
            self._progress.stop(request.number)
        self._progress.note(shapes, outcome.seconds["compute"])
        # The outcome must not depend on whether the watch happened to look in time.
        late = request.timeout is not None and outcome.seconds["compute"] > request.timeout
        report = Report(
            error=timed_out(request.timeout) if late else None,
            fault="timeout" if late else None,
            rows=rows,
            elapsed=time.perf_counter() - arrived,
            seconds=outcome.seconds,
            programs=outcome.programs,
            memory_bytes=self._engine.memory_bytes,
        )
        return report, None if late else outcome.result
