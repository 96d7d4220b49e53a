"""Turns a caller's batch into an order: checked, and copied out of the caller's reach."""

import contextlib
import itertools
import os
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import ray

from clserve.cluster import ray_internals
from clserve.cluster.connection import Connection
from clserve.errors import ClusterError, Error, InputError
from clserve.ops.base import Op
from clserve.ops.batches import Batch, Layout, as_batch, row_count
from clserve.workers import arrays, merging
from clserve.workers.actor import OP_BYTES_KEPT, OPS_KEPT
from clserve.workers.messages import Request
from clserve.workers.order import Order
from clserve.workers.recent import Recent
from clserve.workers.trays import Trays

_LARGEST_INLINE_BYTES = 64 * 1024  # smaller batches travel inside the call, and skip the object store
_FITS_KEPT = 256
_LAST_ENTRY_SECONDS = 30


@dataclass(frozen=True)
class Call:
    """What the batches of one call have in common."""

    op: Op
    layout: Layout
    timeout: float | None
    caller: Hashable
    refs: bool = False


class Intake:
    """Runs in the callers' threads."""

    def __init__(self, connection: Connection, trays: Trays) -> None:
        self._trays = trays
        self._connection = connection
        self._op_refs = Recent[object](OPS_KEPT, OP_BYTES_KEPT)
        self._fits = Recent[arrays.Fit](_FITS_KEPT)  # a check walks every layer of the op
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._door = threading.Condition()
        self._entering: set[int] = set()
        self._closed = False

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def check_open(self) -> None:
        if self.forked:
            raise Error("A pool cannot be used in a forked process. Open a new one in a spawned process.")
        if self._closed:
            raise Error("This pool is closed. Use its results inside the `with` block, or open a new Pool.")
        if failure := self._connection.failure:
            raise ClusterError(f"This pool can do no more work, so open a new one. {failure}")

    @contextlib.contextmanager
    def entry(self) -> Iterator[None]:
        """Holds off `close`, so that Ray does not stop under a batch that is on its way in."""
        try:
            with self._door:
                self.check_open()
                self._entering.add(threading.get_ident())
            yield
        finally:
            with self._door:
                self._entering.discard(threading.get_ident())
                self._door.notify_all()

    def close(self) -> None:
        with self._door:
            self._closed = True
            self._door.wait_for(lambda: self._entering <= {threading.get_ident()}, _LAST_ENTRY_SECONDS)
        self._op_refs.clear()

    def order(self, call: Call, batch: object, index: int) -> Order:
        op = call.op
        op_ref = self._op_refs.get(op.fingerprint, lambda: self._put(op), op._nbytes)
        batch_ref = batch if isinstance(batch, ray.ObjectRef) else None
        request = Request(next(self._numbers), op.fingerprint, op_ref, op._nbytes, call.layout, call.timeout, batch_ref)
        order = Order(
            caller=call.caller, timeout=call.timeout, index=index, label=op.label, request=request, wants_ref=call.refs
        )
        try:
            if batch_ref is None:
                self._load(order, call, as_batch(op, batch))
            else:
                order.size = 2 * self._stored_bytes(batch_ref)  # its result is taken to be as large
        except Exception as error:  # also a lazy array's own, such as a file that cannot be read
            order.refusal = error
        return order

    def _load(self, order: Order, call: Call, batch: Batch) -> None:
        order.rows = row_count(batch)
        key = (call.op.fingerprint, call.layout, arrays.form(call.op, batch))
        batch_bytes, result_bytes, row_form = self._fits.get(key, lambda: arrays.fit(call.op, batch, call.layout))
        order.size = batch_bytes + result_bytes
        # A reference names a whole object, so a result that stays in the store cannot be part of another.
        if row_form is not None and not call.refs and merging.is_small(batch_bytes, result_bytes):
            order.kind = (call.op.fingerprint, call.layout, call.timeout, row_form)
        if order.kind is not None or batch_bytes <= _LARGEST_INLINE_BYTES:
            order.batch = arrays.copy(batch)
        else:
            tray = None if call.refs else self._trays.load(batch, order.size)
            order.batch = tray or self._put(arrays.contiguous(batch))

    def _put(self, value: object) -> object:
        with self._connection.guard():
            return ray.put(value)

    def _stored_bytes(self, ref: object) -> int:
        """0 for an object that is not ready, or that this process knows nothing of."""
        with self._connection.guard():
            if ray_internals.is_foreign(ref):
                raise InputError(
                    "its ObjectRef is not from the Ray that this pool uses. A private Ray ends with its last pool, "
                    "and its references with it: keep one pool open, or pass arrays."
                )
            return int(ray_internals.object_location(ref).get("object_size") or 0)
