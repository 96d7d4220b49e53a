"""A pool without Ray or OpenCL. Each worker is a real `EngineActor` in this process, and runs the op's reference."""

import contextlib
import itertools
import threading
from collections import namedtuple
from concurrent.futures import Future, InvalidStateError
from types import SimpleNamespace
from unittest import mock

import ray

from clserve.cluster.nodes import ClusterNode
from clserve.graph.target import Target
from clserve.ops.batches import as_batch
from clserve.runtime.call import ExecutionResult
from clserve.runtime.devices import Device
from clserve.workers import service
from clserve.workers.actors import actor_pool, engine_actor, handle
from clserve.workers.submit import pending, submitter
from clserve.workers.transport.messages import Worker

NODE = ClusterNode("ab" * 28, (Device(0, "Fake", "cpu", "vendor", "platform", "1", 2, 2**30, None),), cores=2)


class Crash(BaseException):
    """Raise it from `FakeCluster.on_run` to kill the worker."""


class FakeCluster:
    """`on_run(batch)` is called for each batch that is on a device. It may block, or raise."""

    def __init__(self, monkeypatch):
        self.on_run = lambda batch: None
        self.on_open = lambda placement, precision, self_test: None  # may give an error
        self.actors = {}  # by pid
        self._pids = itertools.count(1)
        self._paused = set()
        self._resumed = threading.Condition()
        connection = SimpleNamespace(
            private=True,
            alive=True,
            failure=None,
            guard=contextlib.nullcontext,
            call=lambda function: function(),
            diagnose=lambda error: error,
        )
        fake_ray = SimpleNamespace(
            ObjectRef=_Ref, put=_Ref.of, get=_Ref.result, kill=_Actor.kill, nodes=list, exceptions=ray.exceptions
        )
        for module in (engine_actor, handle, pending, submitter):
            monkeypatch.setattr(module, "ray", fake_ray)
        monkeypatch.setattr(service, "cluster", mock.Mock(acquire=lambda *_: connection))
        monkeypatch.setattr(service, "probe_nodes", lambda *_: [NODE])
        monkeypatch.setattr(service, "local_store_bytes", lambda: 2**30)
        monkeypatch.setattr(handle, "_Actor", _remote(lambda: _Actor(self, next(self._pids))))
        monkeypatch.setattr(actor_pool, "ActivityProbe", lambda *_: mock.Mock(has_been=lambda *_, seconds: False))

    @contextlib.contextmanager
    def paused(self, workers):
        """These workers accept batches, but start none until the block ends."""
        self._paused = {worker.pid for worker in workers}
        try:
            yield
        finally:
            with self._resumed:
                self._paused = set()
                self._resumed.notify_all()

    def wait_while_paused(self, pid):
        with self._resumed:
            self._resumed.wait_for(lambda: pid not in self._paused)


def _remote(function):
    method = SimpleNamespace(remote=function, options=lambda **_: method)
    return method


class _Ref(Future):
    @classmethod
    def of(cls, value):
        (ref := cls()).set_result(value)
        return ref

    def future(self):
        return self


class _Actor:
    """Stands in for Ray's actor handle. Each call runs in a thread, and fails once the actor is killed."""

    def __init__(self, cluster, pid):
        cluster.actors[pid] = self
        self._refs, self._killed = [], False
        actor = engine_actor.EngineActor()
        actor._engine = _Engine(cluster, pid)
        self.open = _remote(lambda *given: _Ref.of(cluster.on_open(*given) or Worker(NODE.devices[0], NODE.id, pid)))
        self.watch = _remote(lambda: self._call(lambda: [actor.watch()], returns=1)[0])
        self.run = _remote(lambda request, batch: self._call(lambda: actor.run(request, _resolve(batch)), returns=2))

    def kill(self):
        self._killed = True
        for ref in self._refs.copy():
            with contextlib.suppress(InvalidStateError):
                ref.set_exception(RuntimeError("the actor died"))

    def _call(self, method, returns):
        def run():
            try:
                # The first value is the reply, so it is set last.
                for ref, value in reversed(list(zip(refs, method(), strict=True))):
                    ref.set_result(value)
            except (Crash, InvalidStateError):
                self.kill()

        refs = [_Ref() for _ in range(returns)]
        self._refs += refs
        threading.Thread(target=self.kill if self._killed else run, daemon=True).start()
        return refs


def _resolve(payload):
    return payload.result() if isinstance(payload, _Ref) else payload


_Call = namedtuple("_Call", "batch result compile_seconds place", defaults=(0, None))


class _Engine:
    memory_bytes, target, accept = 0, Target(True, 8, 2), staticmethod(as_batch)

    def __init__(self, cluster, pid):
        self._cluster = cluster
        self._pid = pid
        self._device = threading.Lock()

    def prepare(self, op, batch, layout):
        self._cluster.wait_while_paused(self._pid)
        return _Call(batch, op.reference(batch, layout))

    def execute(self, call, on_start):
        with self._device:
            on_start()
            self._cluster.on_run(call.batch)
        return ExecutionResult(call.result, {"compute": 1e-6}, {}, 1e-6)
