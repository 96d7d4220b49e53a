"""The Ray actor of a worker: one engine, shared by the few threads that Ray calls it on."""

import contextlib
import os
import pickle
import time
import traceback
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import ray

from clserve.errors import DeviceError, Error
from clserve.graph.target import Precision
from clserve.ops.base import Op
from clserve.ops.batches import Batch, blank, each, from_names, row_count
from clserve.workers.actors.device_claim import claim_device
from clserve.workers.actors.placement import Placement
from clserve.workers.actors.watchdog import ProgressRecorder, Watchdog
from clserve.workers.transport import shared_memory
from clserve.workers.transport.cache import MAX_OP_BYTES, MAX_OPS, LoadingCache
from clserve.workers.transport.messages import (
    Heartbeat,
    OverdueBatch,
    RunReport,
    RunRequest,
    Shapes,
    Worker,
    timeout_error,
)

if TYPE_CHECKING:
    from clserve.runtime.call import Place, PreparedCall

HEARTBEAT_SECONDS = 1.0


class EngineActor:
    """Errors are returned, never raised, so an exception from a call always means that the worker has died."""

    def __init__(self) -> None:
        self._ops = LoadingCache[Op](MAX_OPS, MAX_OP_BYTES)
        self._watchdog = Watchdog()
        self._progress = ProgressRecorder()
        self._mappings = shared_memory.MappingCache()

    def open(self, placement: Placement, precision: Precision, self_test: bool = False) -> Worker | Exception:
        try:
            device = claim_device(placement.device, placement.threads, placement.ordinal)
            from clserve.runtime.engine import Engine

            self._engine = Engine(device, precision).tested() if self_test else Engine(device, precision)
        except Exception as error:
            return _picklable(error)
        return Worker(device, ray.get_runtime_context().get_node_id(), os.getpid())

    def watch(self) -> OverdueBatch | Heartbeat:
        """A long poll. The pool always has one open, so it learns at once of a death or a timeout."""
        return self._watchdog.wait_for_overdue(HEARTBEAT_SECONDS) or self._progress.heartbeat()

    def run(self, request: RunRequest, payload: Any) -> tuple[RunReport, Batch | shared_memory.ShmDescriptor | None]:
        """A batch that came in shared memory has its result written there too, if it fits."""
        if not isinstance(payload, shared_memory.ShmDescriptor):
            return self._run(request, payload)
        try:
            memory = self._mappings.get(payload)
        except OSError as error:
            return RunReport(error=_picklable(error)), None
        in_place = None

        def place(like: Batch) -> Batch | None:
            nonlocal in_place
            in_place = shared_memory.reserve(memory, payload, like)
            return in_place and shared_memory.view(memory, in_place)

        # A CPU's kernels may write a result more than once, which a retry elsewhere into this buffer could then read.
        is_gpu = not self._engine.target.is_cpu
        report, result = self._run(request, shared_memory.view(memory, payload), place if is_gpu else None)
        return report, None if result is None else in_place or shared_memory.append(memory, payload, result) or result

    def warm_up(self, request: RunRequest, shapes: Shapes) -> None:
        """Loads the op, and plans it for a batch of any `shapes`. The first real batch reports whatever fails."""
        with contextlib.suppress(Exception):
            op = self._op_of(request)
            if shapes:
                blanks = {name: blank(shape, dtype) for name, shape, dtype in shapes}
                self._engine.prepare(op, from_names(blanks), request.layout)

    def _op_of(self, request: RunRequest) -> Op:
        return self._ops.get(request.fingerprint, lambda: ray.get(request.op_ref), request.op_bytes)

    def _run(self, request: RunRequest, batch: Any, place: "Place | None" = None) -> tuple[RunReport, Batch | None]:
        arrived = time.perf_counter()
        try:
            op = self._op_of(request)
            batch = self._engine.accept(op, batch if request.batch_ref is None else ray.get(request.batch_ref))
            rows = row_count(batch)
        except ray.exceptions.RayTaskError as error:
            return RunReport(error=_picklable(error.cause)), None
        except Exception as error:
            return RunReport(error=_picklable(error)), None
        with self._progress.working():
            try:
                with self._progress.compiling():
                    call = self._engine.prepare(op, batch, request.layout)
            except Exception as error:
                return RunReport(error=_picklable(error), rows=rows), None
            shapes = (request.fingerprint, request.layout, *((x.shape, x.dtype) for x in each(batch)))
            return self._execute(request, call._replace(place=place), shapes, rows, arrived)

    def _execute(
        self, request: RunRequest, call: "PreparedCall", shapes: Hashable, rows: int, arrived: float
    ) -> tuple[RunReport, Batch | None]:
        def on_start() -> None:
            self._watchdog.start(request.batch_id, request.timeout)
            self._progress.start(request.batch_id, shapes, compiled=call.compile_seconds > 0)

        try:
            outcome = self._engine.execute(call, on_start)
        except Exception as error:
            return RunReport(_picklable(error), "device" if isinstance(error, DeviceError) else None, rows), None
        finally:
            self._watchdog.stop(request.batch_id)
            self._progress.stop(request.batch_id)
        self._progress.record(shapes, outcome.seconds["compute"])
        # Checked here too, so that the outcome does not depend on whether the watchdog woke up in time.
        late = request.timeout is not None and outcome.seconds["compute"] > request.timeout
        report = RunReport(
            error=timeout_error(request.timeout) if late else None,
            fault="timeout" if late else None,
            rows=rows,
            elapsed=time.perf_counter() - arrived,
            seconds=outcome.seconds,
            programs=outcome.programs,
            device_seconds=outcome.device_seconds,
            memory_bytes=self._engine.memory_bytes,
            compile_wait=self._progress.take_compile_wait(),
        )
        return report, None if late else outcome.result


def _picklable(error: Exception) -> Exception:
    """A copy of the error that is sure to reach the driver. An unexpected error gets the worker's traceback."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = Error(f"{type(error).__name__}: {error}")
    if not isinstance(error, Error):
        copy.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return copy
