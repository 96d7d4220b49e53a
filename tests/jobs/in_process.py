"""Stand-ins for Ray's tasks and for a pool, so that a job runs in the test's own process."""

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

from ray import cloudpickle

from clserve import BatchError, Error


def sent(value):
    """A copy, as another process would receive it."""
    return pickle.loads(cloudpickle.dumps(value))


def failed(error):
    (future := Future()).set_exception(error)
    return future


def failed_batch(cause):
    error = BatchError("Batch 0 failed")
    error.__cause__ = cause
    return failed(error)


class InProcessScheduler:
    """One node, whose tasks run in turn on one thread. An `ObjectRef` is an object with a `value`."""

    store_bytes, has_gpus = 1 << 30, False

    def __init__(self, connection, sample, lease_file, limit):
        self.slots, self._in_flight = {"here": limit or 2}, 0
        self._thread = ThreadPoolExecutor(1)

    def refresh(self):
        pass

    def free_node(self, preferred=None):
        return "here" if self._in_flight < self.slots["here"] else None

    def submit_read(self, node, reader, request, count):
        def read(reader, request):
            report, objects = reader(request)
            assert len(objects) <= count
            for ref, value in zip(refs, objects, strict=False):
                ref.value = value
            return sent(report)

        refs = [SimpleNamespace() for _ in range(count)]
        return self._submit(read, reader, request), refs

    def submit_write(self, node, writer, task, refs):
        def write(writer, task):
            try:
                return sent(writer(task, [ref.value for ref in refs]))
            except OSError as error:
                return sent(error)

        return self._submit(write, writer, task)

    def release(self, future):
        self._in_flight -= 1

    def node_of(self, result):
        return "here"

    def _submit(self, function, *arguments):
        self._in_flight += 1
        return self._thread.submit(function, *sent(arguments))


class InProcessPool:
    """Runs each batch at once, in a session."""

    metrics_url = None

    def __init__(self, session):
        self._session, self.workers = session, [SimpleNamespace(device=session.device)]

    def submit_for_ref(self, op, batch, layout, timeout):
        try:
            result = self._session.run(op, batch.value, layout=layout)
        except Error as error:
            return failed_batch(error)
        (future := Future()).set_result(SimpleNamespace(value=result))
        return future

    def close(self, wait):
        pass
