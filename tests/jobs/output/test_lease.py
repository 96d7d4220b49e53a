"""One run at a time owns an output, and one that has lost it can add nothing."""

import errno
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from clserve import Error
from clserve.jobs.output import lease as leases
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.manifest import read_manifest
from clserve.jobs.storage import locate

HOLDER = """
import sys
from clserve.jobs.output.lease import Lease
from clserve.jobs.storage import locate
Lease.take(locate(sys.argv[1])).stage().write(b"half a part")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder(out, monkeypatch):
    monkeypatch.setattr(leases, "_HEARTBEAT_SECONDS", 0.02)
    return locate(str(out))


def test_of_runs_that_start_together_at_most_one_has_it_and_the_others_are_told_who(folder):
    with ThreadPoolExecutor(4) as threads:
        attempts = [threads.submit(Lease.take, folder) for _ in range(4)]
    owners = [attempt.result() for attempt in attempts if not attempt.exception()]
    assert len(owners) <= 1
    assert all("another job is writing" in str(attempt.exception()) for attempt in attempts if attempt.exception())
    owner = owners[0] if owners else Lease.take(folder)
    owner.publish(folder / "a", b"1")
    owner.release()
    Lease.take(folder).release()
    assert (folder / "_runs").names() == []


@pytest.mark.parametrize("file_was_open", [False, True])
def test_a_run_that_is_removed_while_it_writes_its_owner_file_tries_again(folder, monkeypatch, file_was_open):
    write = type(folder).write

    def write_after_a_whole_other_run(owner, content):
        monkeypatch.setattr(type(folder), "write", write)
        if file_was_open:
            write(owner, b"")
        Lease.take(folder).release()
        if not file_was_open:
            write(owner, content)

    monkeypatch.setattr(type(folder), "write", write_after_a_whole_other_run)
    lease = Lease.take(folder)
    lease.publish(folder / "part", b"1")
    lease.release()
    assert (folder / "part").read() == b"1"


def test_a_killed_run_on_this_machine_is_taken_over_without_waiting(folder, monkeypatch):
    monkeypatch.setattr(leases, "_SILENCE_SECONDS", 10**6)
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder.path], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        holder.kill()
        assert read_manifest(folder) is None  # what it left does not make the folder someone else's
        lease = Lease.take(folder)  # while it is still a zombie
    assert (folder / "_runs").names() == [lease.folder.name]
    lease.release()


def test_a_paused_run_can_commit_nothing_once_it_is_taken_over(folder, monkeypatch):
    slow = Lease.take(folder)
    slow.owner.write(json.dumps({"host": "elsewhere", "pid": 1, "processes": "another machine's"}).encode())
    (staged := slow.stage()).write(b"old")
    slow._released.set()
    slow._heartbeat.join()
    monkeypatch.setattr(leases, "_SILENCE_SECONDS", 0.2)
    new = Lease.take(folder)
    with pytest.raises(Error, match="taken over"):
        slow.commit(staged, folder / "part")
    with pytest.raises(FileNotFoundError):  # as if it had passed its check just before
        staged.move(folder / "part")
    slow.release()
    new.publish(folder / "part", b"new")
    assert (folder / "part").read() == b"new"
    new.release()


def test_an_outage_does_not_count_as_a_live_runs_silence(folder, monkeypatch):
    live = Lease.take(folder)
    live.owner.write(json.dumps({"host": "elsewhere", "pid": 1, "processes": "another machine's"}).encode())
    read, clock, errors = type(folder).read, [0.0], [OSError(errno.ESTALE, "Stale file handle")]

    def read_after_a_long_outage(file):
        if file.name == "owner" and errors:
            clock[0] += 2 * leases._SILENCE_SECONDS
            raise errors.pop()
        return read(file)

    monkeypatch.setattr(type(folder), "read", read_after_a_long_outage)
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=time.sleep))
    with pytest.raises(Error, match=r"another job is writing.*'elsewhere'"):
        Lease.take(folder)
    live.publish(folder / "part", b"1")
    live.release()


def owner_as_first_released(pid):
    """The `owner` record that the first release writes for a process, and compares with another run's."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    born = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()[19]
    return {"pid": pid, "processes": f"{boot} {Path('/proc/self/ns/pid').readlink()}", "born": born}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these records")
def test_the_first_release_and_this_one_agree_on_whether_an_owner_is_alive(folder):
    lease = Lease.take(folder)
    assert json.loads(lease.owner.read()).items() >= owner_as_first_released(os.getpid()).items()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=-1) as other:
        owner = owner_as_first_released(other.pid)
        lease.owner.write(json.dumps(owner | {"born": str(int(owner["born"]) + 1)}).encode())
        assert leases._owner_unless_dead(lease.folder) is None  # its id now names another process
        lease.owner.write(json.dumps(owner).encode())
        assert leases._owner_unless_dead(lease.folder) == owner
        other.kill()
    assert leases._owner_unless_dead(lease.folder) is None
    lease.release()
