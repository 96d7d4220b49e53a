"""Gives one run at a time the right to change an output, with no more than any store offers.

A run announces itself in `_runs/` and then looks for others, so of two that start together, at least one sees the
other. Whatever it adds to the output, it first leaves in its own folder there, then checks that its `owner` file
stands, and then moves. A run that takes over removes that file, then the folder, and only then looks at the output.
So a run that was merely slow, and a writer that outlives its driver, can add nothing behind the new owner's back.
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

from clserve.errors import Error
from clserve.jobs.output import RUNS
from clserve.jobs.places import Place
from clserve.jobs.places.outages import is_transient, retry

logger = logging.getLogger(__name__)

RUN_PREFIX = "run-"
_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 15.0
_LOOK_SECONDS = 0.1
_ATTEMPTS = 3


class Lease:
    def __init__(self, output: Place) -> None:
        self._output = output
        self.folder = output / RUNS / f"{RUN_PREFIX}{secrets.token_hex(8)}"
        self.owner = self.folder / "owner"
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="clserve-lease", daemon=True)

    @classmethod
    def take(cls, output: Place) -> Self:
        rival: dict[str, Any] = {}
        for attempt in range(_ATTEMPTS):
            time.sleep(random.SystemRandom().uniform(0, 0.5 * attempt))  # two that started together now do not
            lease = cls(output)
            try:
                # Each try watches the others anew, since an outage stops their heartbeats too.
                if (found := retry(f"write to {output}", lease._contend)) is None:
                    return lease
                rival = found or rival
            except BaseException:
                lease.release()
                raise
            lease.release()
        who = f": process {rival.get('pid')} on {rival.get('host')!r}" if rival else ""
        raise Error(f"another job is writing to {output}{who}. Let it finish, or end it and run this command again")

    def stage(self) -> Place:
        """A name for a file that is to be committed."""
        return self.folder / f"{secrets.token_hex(8)}.staged"

    def check(self) -> None:
        if self.owner.kind() is None:
            raise Error(f"this job has lost {self._output}: it was removed, or taken over while this job stood still")

    def commit(self, staged: Place, target: Place) -> None:
        """Safe to repeat after an outage."""
        self.check()
        try:
            staged.move(target)
        except OSError as error:
            # It may have been moved by a try whose answer was lost. Only a run that takes over also removes it.
            if is_transient(error) or staged.kind():
                raise
            self.check()
            if not target.kind():
                raise

    def publish(self, target: Place, content: bytes | memoryview) -> None:
        staged = self.stage()
        staged.write(content)
        self.commit(staged, target)

    def release(self) -> None:
        self._ended.set()
        if self._heart.is_alive():
            self._heart.join()
        with contextlib.suppress(OSError):  # the next run clears it away
            _remove_run(self.folder)

    def _contend(self) -> dict[str, Any] | None:
        """None, with this one the only run. Or else what is known of a live rival, which is nothing if that one
        cleared this run away before it had announced itself."""
        self.folder.make_folder()
        me = {"host": socket.gethostname(), "pid": os.getpid(), "processes": _process_table()}
        try:
            self.owner.write(json.dumps(me | {"born": _birth(os.getpid())}).encode())
        except FileNotFoundError:
            return {}
        if not self._heart.is_alive():
            self._heart.start()
        runs = self.folder.parent
        others = [runs / name for name in runs.names() if name.startswith(RUN_PREFIX) and name != self.folder.name]
        if rival := _first_alive(others):
            return rival
        if self.owner.kind() is None:
            return {}
        for other in others:
            _remove_run(other)
        return None

    def _beat(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                (self.folder / "heartbeat").write(secrets.token_hex(8).encode())


def _remove_run(folder: Place) -> None:
    (folder / "owner").remove()
    folder.remove_folder()


def _first_alive(runs: list[Place]) -> dict[str, Any] | None:
    """Watches for a change rather than comparing times, since machines' clocks differ."""
    beats, started, said = {run: _read(run / "heartbeat") for run in runs}, time.monotonic(), False
    while owners := {run: owner for run in beats if (owner := _owner_unless_dead(run))}:
        for run, owner in owners.items():
            if _read(run / "heartbeat") != beats[run]:
                return owner
        if (waited := time.monotonic() - started) > _SILENCE_SECONDS:
            break
        if waited > 2 * _HEARTBEAT_SECONDS and not said:
            said = True
            logger.info("An earlier run has gone silent. Waiting up to %g s to be sure of that.", _SILENCE_SECONDS)
        time.sleep(_LOOK_SECONDS)
    return None


def _read(file: Place) -> bytes:
    try:
        return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _owner_unless_dead(run: Place) -> dict[str, Any] | None:
    try:
        owner: dict[str, Any] = json.loads(_read(run / "owner"))
    except ValueError:  # it has yet to announce itself, and so has yet to look
        return None
    is_neighbour = owner.get("processes") is not None and owner["processes"] == _process_table()
    return None if is_neighbour and _birth(owner["pid"]) != owner["born"] else owner


def _process_table() -> str | None:
    """Equal for processes that know each other by the same ids."""
    with contextlib.suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _birth(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with its id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (OSError, ValueError):
        return None
    return None if state in "ZX" else fields[18]
