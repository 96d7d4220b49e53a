"""Turns a caller's batch into a `PendingBatch`: validated, and copied so that the caller may reuse its arrays."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

import ray

from clserve.cluster import ray_internals
from clserve.cluster.connection import Connection
from clserve.errors import ClusterError, Error, InputError
from clserve.ops.batches import Batch, as_batch, as_files, row_count
from clserve.ops.interface import nbytes_of, takes_files
from clserve.workers.scheduling import dynamic_batching
from clserve.workers.settings import CallOptions
from clserve.workers.submit.pending import PendingBatch
from clserve.workers.transport import arrays
from clserve.workers.transport.cache import MAX_OP_BYTES, MAX_OPS, LoadingCache
from clserve.workers.transport.messages import RunRequest
from clserve.workers.transport.shared_memory import MAX_INLINE_BYTES, ShmBufferPool

_MAX_SIGNATURES = 256
_CLOSE_SECONDS = 30
_BYTES_PER_ENCODED_BYTE = 10  # of a batch of images and its result, which may be their pixels


class Submitter:
    """Runs in the callers' threads."""

    def __init__(self, connection: Connection, buffers: ShmBufferPool) -> None:
        self._buffers = buffers
        self._connection = connection
        self._op_refs = LoadingCache[object](MAX_OPS, MAX_OP_BYTES)
        self._infos = LoadingCache[arrays.BatchInfo](_MAX_SIGNATURES)  # validating walks every layer of the op
        self._batch_ids = itertools.count()
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._submitting_threads: set[int] = set()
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
    def submitting(self) -> Iterator[None]:
        """Makes `close` wait, so that Ray is not shut down while a batch is being submitted."""
        try:
            with self._changed:
                self.check_open()
                self._submitting_threads.add(threading.get_ident())
            yield
        finally:
            with self._changed:
                self._submitting_threads.discard(threading.get_ident())
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: self._submitting_threads <= {threading.get_ident()}, _CLOSE_SECONDS)
        self._op_refs.clear()

    def request(self, call: CallOptions, batch_ref: object = None) -> RunRequest:
        op, op_bytes = call.op, nbytes_of(call.op)
        op_ref = self._op_refs.get(op.fingerprint, lambda: self._put(op), op_bytes)
        return RunRequest(next(self._batch_ids), op.fingerprint, op_ref, op_bytes, call.layout, call.timeout, batch_ref)

    def prepare(self, call: CallOptions, batch: object, index: int) -> PendingBatch:
        op, _, timeout, refs, caller = call
        batch_ref = batch if isinstance(batch, ray.ObjectRef) else None
        request = self.request(call, batch_ref)
        pending = PendingBatch(
            caller=caller, timeout=timeout, index=index, label=op.label, request=request, wants_ref=refs
        )
        try:
            if batch_ref is None and takes_files(op):  # a worker decodes them, so their size is not known here
                files = as_files(op, batch)
                pending.rows, pending.nbytes = len(files), _BYTES_PER_ENCODED_BYTE * sum(map(len, files))
                pending.payload = self._put(files)
            elif batch_ref is None:
                self._load(pending, call, as_batch(op, batch))
            else:
                pending.nbytes = 2 * self._stored_bytes(batch_ref)  # assuming a result of the same size
        except Exception as error:  # also that of a lazy array, such as a file that cannot be read
            pending.input_error = error
        return pending

    def _load(self, pending: PendingBatch, call: CallOptions, batch: Batch) -> None:
        """Validates the batch, and copies it to where it will travel: the call, shared memory or the object store."""
        pending.rows = row_count(batch)
        key = (call.op.fingerprint, call.layout, arrays.signature(call.op, batch))
        info = self._infos.get(key, lambda: arrays.inspect_batch(call.op, batch, call.layout))
        pending.nbytes = info.batch_bytes + info.result_bytes
        # A reference names a whole object, so a result that stays in the store cannot be part of a merged one.
        small = dynamic_batching.is_small(info.batch_bytes, info.result_bytes)
        if small and info.row_signature is not None and not call.refs:
            pending.merge_key = (call.op.fingerprint, call.layout, call.timeout, info.row_signature)
        if pending.merge_key is not None or info.batch_bytes <= MAX_INLINE_BYTES:
            pending.payload = arrays.copy(batch)
        else:
            buffer = None if call.refs else self._buffers.store(batch, pending.nbytes)
            pending.payload = buffer or self._put(arrays.contiguous(batch))

    def _put(self, value: object) -> object:
        with self._connection.guard():
            return ray.put(value)

    def _stored_bytes(self, ref: object) -> int:
        """0 for an object that is not ready, or whose size this process does not know."""
        with self._connection.guard():
            if ray_internals.is_foreign(ref):
                raise InputError(
                    "its ObjectRef is not from the Ray that this pool uses. A private Ray ends with its last pool, "
                    "and its references with it: keep one pool open, or pass arrays."
                )
            return int(ray_internals.object_location(ref).get("object_size") or 0)
