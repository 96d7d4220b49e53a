"""`Pool`: runs an op over many batches, on workers that each own a device."""

import contextlib
import logging
import weakref
from collections.abc import Generator, Iterable, Sized
from concurrent.futures import Future
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self

from clserve.cluster.environment import importing_ray
from clserve.cluster.sharing import check_platform
from clserve.errors import BatchError, UnusableDeviceError
from clserve.graph.target import Precision
from clserve.ops.base import Op, require_op
from clserve.ops.batches import check_layout
from clserve.ops.spec import Layout
from clserve.runtime.devices import Device
from clserve.workers.settings import CallOptions, Seconds, Settings, check_batches, check_on_error, validate
from clserve.workers.transport.messages import Shapes, Usage, Worker

__all__ = ["Pool"]

logger = logging.getLogger(__name__)

OnError = Literal["raise", "return"]
_Pairs = Generator[tuple[int, Any], None, None]  # each batch's index and result


class Pool:
    """Ray actors, each with its own device context and program cache. Threads may share a pool.

    Args:
        workers: How many. None means one for each free GPU, else one for each CPU node. `(min, max)`
            grows while batches wait, which lets Ray's autoscaler add nodes, and shrinks when idle.
        device: "auto", "cpu", "gpu", part of a device's name, or (on one machine) an index or a `Device`.
        precision: The least that is acceptable inside: "fp32", "tf32" or "fp16".
        address: The Ray cluster to join, or "local" for a private one. None takes this process's
            connection, else `RAY_ADDRESS`, else a cluster that `ray start` runs here, else a private one.
        gpus_per_worker: How much of a GPU each worker reserves.
        start_timeout: Seconds to wait for Ray, and then for the workers.
        timeout: The timeout of each call that gives none: seconds for one batch on its device.
        max_retries: How often a batch is run again after it ended a worker or ran past its timeout.
        metrics_port: Where to serve Prometheus metrics. None serves none, and 0 picks a free port.
        metrics_host: The interface to serve them on.
        pushgateway: The URL of a Pushgateway to send them to.
    """

    def __init__(
        self,
        workers: int | tuple[int, int] | None = None,
        device: str | int | Device = "auto",
        precision: Precision = "fp32",
        *,
        address: str | None = None,
        gpus_per_worker: float = 1,
        start_timeout: float = 120,
        timeout: float | None = None,
        max_retries: int = 2,
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
        pushgateway: str | None = None,
    ) -> None:
        check_platform()
        settings = Settings(
            workers=workers,
            device=device.index if isinstance(device, Device) else device,
            precision=precision,
            address=address,
            gpus_per_worker=gpus_per_worker,
            start_timeout=start_timeout,
            timeout=timeout,
            max_retries=max_retries,
            metrics_port=metrics_port,
            metrics_host=metrics_host,
            pushgateway=pushgateway,
        )
        with importing_ray():
            from clserve.workers.service import Service
        try:
            self._service = Service(settings)
        except UnusableDeviceError as error:
            logger.warning("No GPU is usable, so this pool runs on the CPU. %s", error)
            self._service = Service(replace(settings, device="cpu"))
        weakref.finalize(self, self._service.close_when_idle).atexit = False

    @property
    def workers(self) -> list[Worker]:
        """The live workers, each with `.device`, `.node` and `.pid`."""
        return self._service.workers

    @property
    def metrics_url(self) -> str | None:
        """The address of `/metrics`, if the pool serves it."""
        return self._service.metrics_url

    def map(
        self,
        op: Op,
        batches: Iterable[Any],
        layout: Layout = "NCHW",
        on_error: OnError = "raise",
        timeout: float | None = None,
        progress: bool = False,
        *,
        refs: bool = False,
    ) -> list[Any]:
        """The result of `op` for each batch, in order.

        Args:
            op: What to run.
            batches: Arrays, dicts of arrays, or Ray `ObjectRef`s to either.
            layout: That of the 4-D arrays, in and out.
            on_error: "raise" a batch's `BatchError`, or "return" it in the result's place.
            timeout: Seconds for one batch on its device, without queueing or compiling.
            progress: Show a bar on standard error.
            refs: Return `ObjectRef`s, and leave the results in Ray's object store.
        """
        check_on_error(on_error)
        # All results are kept anyway, so they are taken unordered, and a slow batch does not stop the reading.
        pairs = self._stream(CallOptions(op, layout, timeout, refs), batches, "return", progress, ordered=False)
        return _in_order(pairs, raise_errors=on_error == "raise")

    def imap(
        self,
        op: Op,
        batches: Iterable[Any],
        layout: Layout = "NCHW",
        on_error: OnError = "raise",
        timeout: float | None = None,
        progress: bool = False,
        *,
        refs: bool = False,
    ) -> Generator[Any, None, None]:
        """The lazy form of `map`. It reads only a few batches ahead, so `batches` may be endless."""
        pairs = self._stream(CallOptions(op, layout, timeout, refs), batches, on_error, progress, ordered=True)
        return _without_indices(pairs)

    def imap_unordered(
        self,
        op: Op,
        batches: Iterable[Any],
        layout: Layout = "NCHW",
        on_error: OnError = "raise",
        timeout: float | None = None,
        progress: bool = False,
        *,
        refs: bool = False,
    ) -> Generator[tuple[int, Any], None, None]:
        """Like `imap`, but yields `(index, result)` as each batch finishes."""
        return self._stream(CallOptions(op, layout, timeout, refs), batches, on_error, progress, ordered=False)

    def submit(self, op: Op, batch: Any, layout: Layout = "NCHW", timeout: float | None = None) -> Future[Any]:
        """Queues one batch, and blocks while the queue is full. A failure is the future's `BatchError`."""
        self._check_call(call := CallOptions(op, layout, timeout, refs=False))
        return self._service.submit(call, batch)

    async def submit_async(self, op: Op, batch: Any, layout: Layout = "NCHW", timeout: float | None = None) -> Any:
        """`submit` for asyncio: gives the result, and waits for room without blocking the event loop."""
        self._check_call(call := CallOptions(op, layout, timeout, refs=False))
        return await self._service.submit_async(call, batch)

    def close(self, wait: bool = True) -> None:
        """Stops the workers: after the submitted batches have finished or, with `wait=False`, by failing them."""
        self._service.close(wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # An ordinary error lets submitted work finish. Ctrl-C and `sys.exit()` do not wait for it.
        self.close(wait=kind is None or issubclass(kind, Exception))

    def __reduce__(self) -> Any:
        raise TypeError("A Pool belongs to the process that opened it, and cannot be pickled or copied.")

    def _check_call(self, call: CallOptions) -> None:
        require_op(call.op)
        check_layout(call.layout)
        if call.timeout is not None:
            validate("timeout", call.timeout, Seconds)
        self._service.check_usable()

    def _stream(self, call: CallOptions, batches: Any, on_error: OnError, progress: bool, ordered: bool) -> _Pairs:
        """Checks the arguments now, and leaves the work to the generator."""
        self._check_call(call)
        check_batches(batches)
        check_on_error(on_error)

        def results() -> _Pairs:
            # Using `self` here keeps the pool from being garbage collected while the iterator lives.
            pairs = self._service.stream(call, batches, ordered=ordered, raise_errors=on_error == "raise")
            yield from _with_progress_bar(pairs, call.op.label, batches) if progress else pairs

        return results()


def submit_for_ref(pool: Pool, op: Op, batch: object, layout: Layout, timeout: float | None) -> Future[Any]:
    """`pool.submit` for jobs. The result stays in the object store, and the future gives its `ObjectRef`."""
    return pool._service.submit(CallOptions(op, layout, timeout, refs=True), batch)


def warm_up(pool: Pool, op: Op, shapes: Shapes, layout: Layout) -> None:
    """Has the workers load the op, and plan it for a batch of any `shapes`, while the first batches are being read."""
    pool._service.warm_up(CallOptions(op, layout, None, refs=True), shapes)


def settings_of(pool: Pool) -> Settings:
    """Raises unless the pool can take work."""
    pool._service.check_usable()
    return pool._service.settings


def activity_of(pool: Pool) -> tuple[bool, Usage]:
    """Whether a worker is waiting for the compiler now, and how they have all spent their time."""
    return pool._service.activity


def _in_order(pairs: _Pairs, *, raise_errors: bool) -> list[Any]:
    """Sorts the results by index. Of several errors, it raises the one with the lowest index."""
    results: list[Any] = []
    early: dict[int, Any] = {}
    with contextlib.closing(pairs):
        for index, result in pairs:
            early[index] = result
            while len(results) in early:
                results.append(early.pop(len(results)))
                if raise_errors and isinstance(results[-1], BatchError):
                    raise results[-1]
    return results


def _without_indices(pairs: _Pairs) -> Generator[Any, None, None]:
    with contextlib.closing(pairs):
        for _, result in pairs:
            yield result


def _with_progress_bar(pairs: _Pairs, label: str, batches: Iterable[Any]) -> _Pairs:
    from rich import console, progress

    title = progress.TextColumn("{task.description}", markup=False)
    count = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TextColumn("batches")
    times = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
    printable = "".join(character if character.isprintable() else "?" for character in label)
    total = len(batches) if isinstance(batches, Sized) else None
    # Rich would otherwise redirect the caller's own `print`s from standard output to the bar's stream.
    bar = progress.Progress(title, *count, *times, console=console.Console(stderr=True), redirect_stdout=False)
    with contextlib.closing(pairs), bar:
        task = bar.add_task(printable, total=total)
        for pair in pairs:
            bar.advance(task)
            yield pair
