"""A lease with fencing, which lets one run at a time change an output. It needs no locks, so it works on S3.

A run writes an `owner` file to a folder of its own in `_runs/`, and then looks for other runs. So of two that start
together, at least one sees the other. To add a file, a run stages it in that folder, checks that `owner` is still
there, and moves it. A run that takes over removes `owner`, then the folder, and only then reads the output. So
neither a run that was only paused, nor a write task that outlives its driver, can add a file afterwards.
"""

import contextlib
import json
import logging
import os
import random
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any, Self

import psutil

from clserve.errors import Error
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.outages import is_transient, retry

logger = logging.getLogger(__name__)

RUNS, RUN_PREFIX = "_runs", "run-"
_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 15.0
_POLL_SECONDS = 0.1
_ATTEMPTS = 3


class Lease:
    def __init__(self, output: StoragePath) -> None:
        self.output = output
        self.folder = output / RUNS / f"{RUN_PREFIX}{secrets.token_hex(8)}"
        self.owner = self.folder / "owner"
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, name="clserve-lease", daemon=True)

    @classmethod
    def take(cls, output: StoragePath) -> Self:
        holder: dict[str, Any] = {}
        for attempt in range(_ATTEMPTS):
            time.sleep(random.SystemRandom().uniform(0, 0.5 * attempt))  # jitter, for runs that started together
            lease = cls(output)
            try:
                # Each retry starts the wait for heartbeats again, since an outage stops those too.
                if (found := retry(f"write to {output}", lease._try_take)) is None:
                    return lease
                holder = found or holder
            except BaseException:
                lease.release()
                raise
            lease.release()
        who = f": process {holder.get('pid')} on {holder.get('host')!r}" if holder else ""
        raise Error(f"another job is writing to {output}{who}. Let it finish, or end it and run this command again")

    def stage(self) -> StoragePath:
        """A new path, to write a file to before it is committed."""
        return self.folder / f"{secrets.token_hex(8)}.staged"

    def check(self) -> None:
        if self.owner.kind() is None:
            raise Error(f"this job has lost {self.output}: it was removed, or taken over while this job was paused")

    def commit(self, staged: StoragePath, target: StoragePath) -> None:
        """Safe to repeat after an outage."""
        self.check()
        try:
            staged.move(target)
        except OSError as error:
            # If the staged file is gone, either an earlier try moved it, or another run took over.
            if is_transient(error) or staged.kind():
                raise
            self.check()
            if not target.kind():
                raise

    def publish(self, target: StoragePath, content: bytes | memoryview) -> None:
        staged = self.stage()
        staged.write(content)
        self.commit(staged, target)

    def remove(self, file: StoragePath) -> None:
        self.check()
        file.remove()

    def move_aside(self, file: StoragePath, folder: StoragePath) -> None:
        folder.make_folder()
        self.commit(file, folder / file.name)

    def release(self) -> None:
        self._released.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        with contextlib.suppress(OSError):  # otherwise the next run removes it
            _remove_run(self.folder)

    def _try_take(self) -> dict[str, Any] | None:
        """None on success. Otherwise the holder's `owner` record, or {} if another run removed this one's folder."""
        self.folder.make_folder()
        me = {"host": socket.gethostname(), "pid": os.getpid(), "processes": _pid_namespace()}
        try:
            self.owner.write(json.dumps(me | {"born": me["processes"] and _start_ticks(os.getpid())}).encode())
        except FileNotFoundError:
            return {}
        if not self._heartbeat.is_alive():
            self._heartbeat.start()
        runs = self.folder.parent
        others = [runs / name for name in runs.names() if name.startswith(RUN_PREFIX) and name != self.folder.name]
        if holder := _first_alive(others):
            return holder
        if self.owner.kind() is None:
            return {}
        for other in others:
            _remove_run(other)
        return None

    def _send_heartbeats(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                (self.folder / "heartbeat").write(secrets.token_hex(8).encode())


class DryRunLease(Lease):
    """Is never taken, and changes nothing."""

    def publish(self, target: StoragePath, content: bytes | memoryview) -> None:
        pass

    def remove(self, file: StoragePath) -> None:
        pass

    def move_aside(self, file: StoragePath, folder: StoragePath) -> None:
        pass


def _remove_run(folder: StoragePath) -> None:
    (folder / "owner").remove()
    folder.remove_folder()


def _first_alive(runs: list[StoragePath]) -> dict[str, Any] | None:
    """The owner of a run whose heartbeat changes. Times cannot be compared, since machines' clocks differ."""
    beats, started, logged = {run: _read(run / "heartbeat") for run in runs}, time.monotonic(), False
    while owners := {run: owner for run in beats if (owner := _owner_unless_dead(run))}:
        for run, owner in owners.items():
            if _read(run / "heartbeat") != beats[run]:
                return owner
        if (waited := time.monotonic() - started) > _SILENCE_SECONDS:
            break
        if waited > 2 * _HEARTBEAT_SECONDS and not logged:
            logged = True
            logger.info("An earlier run has gone silent. Waiting up to %g s to be sure of that.", _SILENCE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return None


def _read(file: StoragePath) -> bytes:
    try:
        return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _owner_unless_dead(run: StoragePath) -> dict[str, Any] | None:
    try:
        owner: dict[str, Any] = json.loads(_read(run / "owner"))
    except ValueError:  # it has not written the file yet, so it will see this run when it looks
        return None
    is_local = owner.get("processes") is not None and owner["processes"] == _pid_namespace()
    return None if is_local and _start_ticks(owner["pid"]) != owner["born"] else owner


def _pid_namespace() -> str | None:
    """Identifies this boot and PID namespace, within which a process id means the same to every process."""
    with contextlib.suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _start_ticks(pid: int) -> str | None:
    """When a live process started, in clock ticks since boot, which tells it from a later one with the same id."""
    try:
        boot, process = psutil.boot_time(), psutil.Process(pid)
        is_dead, started = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD), process.create_time()
    except (psutil.Error, OSError, ValueError):
        return None
    if psutil.boot_time() != boot:  # the system's clock was set meanwhile
        return _start_ticks(pid)
    return None if is_dead else str(round((started - boot) * os.sysconf("SC_CLK_TCK")))
