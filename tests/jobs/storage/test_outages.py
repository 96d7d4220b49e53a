"""A disk that fails for a while, or for good, costs time and never an input. S3 is in test_scenarios.py."""

import contextlib
import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clserve
from clserve import Error, InputError
from clserve.jobs.execution import pipeline
from clserve.jobs.storage import LocalPath, outages
from tests.jobs.samples import COPY, assert_results, chw, encoded, failures, photos, results, write

IMAGES = photos(6)
RIGHT = dict(enumerate(chw(IMAGES).values()))


class Disk:
    """Makes operations fail, in any process. Each fault is a file that names an operation, a path and an errno."""

    def __init__(self, folder):
        self._folder = folder

    def fail(self, operation, pattern, code=errno.EIO, times=2):
        """`times` of None is for good."""
        for number in range(times or 1):
            name = f"{len(list(self._folder.iterdir()))}.{'once' if times else 'always'}{number}"
            (self._folder / name).write_text(f"{operation} {pattern} {code}")

    def repair(self):
        for fault in self._folder.iterdir():
            fault.unlink()

    @property
    def all_faults_hit(self):
        return not any(self._folder.iterdir())


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (faults := tmp_path / "faults").mkdir()

    def inject(operation, path):
        for fault in faults.iterdir():
            code = 0
            with contextlib.suppress(FileNotFoundError):
                failing, pattern, number = fault.read_text().split()
                if failing == operation and Path(path).match(pattern):
                    if "once" in fault.name:
                        fault.unlink()
                    code = int(number)
            if code:
                raise OSError(code, os.strerror(code))

    class FailingFile(io.FileIO):
        def read(self, size=-1):
            inject("read", self.name)
            return super().read(size)

    class FailingPath(LocalPath):  # defined here, so that it is sent to the tasks whole
        def names(self):
            inject("names", self.path)
            return super().names()

        def open(self):
            inject("open", self.path)
            super().open().close()
            return FailingFile(self.path)

        def write(self, content):
            inject("write", self.path)
            super().write(content)

        def move(self, target):
            inject("move", target.path)
            super().move(target)
            inject("moved", target.path)

    stat = os.stat

    def failing_stat(path, **options):
        if str(path).startswith(str(tmp_path / "in")):
            inject("stat", path)
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", failing_stat)
    monkeypatch.setattr("clserve.jobs.storage.LocalPath", FailingPath)
    monkeypatch.setattr(outages, "_MAX_DELAY", 0.02)
    monkeypatch.setattr("clserve.jobs.execution.event_loop._TICK_SECONDS", 0.02)
    return Disk(faults)


@pytest.fixture
def impatient(monkeypatch):
    return lambda: monkeypatch.setattr(outages, "_MAX_OUTAGE_SECONDS", 0.3)


@pytest.fixture
def once_running(monkeypatch):
    """Calls a function after the job has listed and sampled its inputs."""
    begin = pipeline.Pipeline.__init__

    def install(action):
        def beginning(*given):
            monkeypatch.setattr(pipeline.Pipeline, "__init__", begin)
            action()
            begin(*given)

        monkeypatch.setattr(pipeline.Pipeline, "__init__", beginning)

    return install


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", IMAGES)


@pytest.fixture(params=["files", "npy", "parquet", "prefetched parquet"])
def source(request, tmp_path, monkeypatch):
    """A job's input, and its right results."""
    if request.param == "files":
        return write(tmp_path / "in", IMAGES), chw(IMAGES)
    if request.param == "npy":
        return write(tmp_path / "in", {"x.npy": np.stack(list(RIGHT.values()))}) / "x.npy", RIGHT
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"image": list(map(encoded, IMAGES.values()))}), tmp_path / "in/x.parquet")
    if request.param == "prefetched parquet":
        monkeypatch.setattr("clserve.jobs.sources.tables.source.TableSource.is_sequential", lambda *_: True)
    return tmp_path / "in/x.parquet", RIGHT


@pytest.mark.parametrize(
    ("operation", "pattern", "code"),
    [
        ("names", "out", errno.ESTALE),
        ("stat", "0002.png", errno.EIO),
        ("open", "0000.png", errno.EMFILE),  # the sample
        ("read", "0003.png", errno.ETIMEDOUT),
        ("write", "owner", errno.ENOTCONN),
        ("names", "_runs", errno.EIO),
        ("write", "*.staged", errno.EIO),
        ("move", "_job.json", errno.EHOSTDOWN),
        ("move", "part-*", errno.ESTALE),
        ("moved", "part-*", errno.ETIMEDOUT),
        ("move", "_failed.jsonl", errno.EIO),
    ],
)
def test_a_transient_error_in_any_phase_costs_nothing(run, disk, folder, out, operation, pattern, code):
    write(folder, {"bad.png": b""})
    disk.fail(operation, pattern, code, times=1 if operation == "moved" else 2)
    assert run(COPY, folder, batch_size=4).done == 6
    assert disk.all_faults_hit
    assert_results(results(out), chw(IMAGES))
    assert failures(out) == {"bad.png": "the file is empty"}


def test_a_rename_that_was_done_though_it_says_that_there_is_no_file(run, disk, folder, out):
    disk.fail("moved", "part-*", errno.ENOENT, times=1)  # as NFS does when it sends a request again
    assert run(COPY, folder).done == 6
    assert_results(results(out), chw(IMAGES))


def test_a_model_and_labels_are_waited_for(run, disk, tmp_path, monkeypatch):
    clserve.save(COPY, model := tmp_path / "copy.json")
    read, errors = Path.read_bytes, [OSError(errno.EIO, "Input/output error")] * 2

    def failing(path):
        if path == model and errors:
            raise errors.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", failing)
    disk.fail("read", "names.txt")
    write(tmp_path, {"names.txt": b"a\nb\n", "x.npy": np.ones((3, 2, 1, 1), np.float32)})
    assert run(model, tmp_path / "x.npy", top_k=1, labels=tmp_path / "names.txt").done == 3
    assert disk.all_faults_hit
    assert not errors


def test_reads_and_writes_that_fail_midway_are_waited_for_with_a_warning(run, disk, source, out, once_running, caplog):
    def break_disk():
        disk.fail("read", "in/*", times=12)
        disk.fail("write", "*.staged", times=3)

    disk.fail("read", "in/*")
    once_running(break_disk)
    run(COPY, source[0], batch_size=2, readers=1)
    assert_results(results(out), source[1])
    assert failures(out) == {}
    assert f"s to write to {out}: Input/output error" in caplog.text


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ENOENT])
def test_storage_that_is_gone_stops_the_job_and_a_later_run_finishes(
    run, disk, source, out, once_running, impatient, code
):
    """A lost mount or expired credentials look like files that are missing or forbidden."""
    impatient()
    once_running(lambda: [disk.fail(operation, "in/*", code, times=None) for operation in ("open", "read")])
    with pytest.raises(Error, match=f"gave up trying to read the input.*{os.strerror(code)}") as stop:
        run(COPY, source[0], batch_size=2)
    assert not isinstance(stop.value, InputError)
    assert failures(out) == {}
    disk.repair()
    run(COPY, source[0])
    assert_results(results(out), source[1])


@pytest.mark.parametrize(("operation", "pattern"), [("write", "*.staged"), ("move", "part-*")])
def test_an_output_that_is_gone_stops_the_job(run, disk, folder, out, once_running, impatient, operation, pattern):
    impatient()
    once_running(lambda: disk.fail(operation, pattern, times=None))
    with pytest.raises(Error, match="gave up trying to write to"):
        run(COPY, folder)
    assert failures(out) == {}
    disk.repair()
    assert run(COPY, folder).done == 6


@pytest.mark.parametrize("name", ["0000.png", "0002.png"])  # the first is the sample
def test_a_file_with_a_bad_sector_is_named_once_the_others_are_done(
    run, disk, folder, out, impatient, monkeypatch, name
):
    monkeypatch.setattr("clserve.jobs.output.failures.FailureLog.check", lambda _, done: done == 5 and impatient())
    disk.fail("read", name, times=None)
    with pytest.raises(Error, match=f"gave up.*{name}: Input/output error"):
        run(COPY, folder)
    assert failures(out) == {}
    disk.repair()
    assert run(COPY, folder).already_done == 5


def test_a_table_that_keeps_failing_does_not_hold_up_the_later_ones(
    run, disk, tmp_path, out, once_running, monkeypatch
):
    def give_up_soon(backoff, error):
        if backoff._attempts == 8:
            raise outages.OutageTooLong("gave up")
        failed(backoff, error)

    failed = outages.Backoff.failed
    monkeypatch.setattr(outages.Backoff, "failed", give_up_soon)
    (tmp_path / "in").mkdir()
    for name, rows in (("a", 2), ("b", 200), ("c", 2)):
        pq.write_table(pa.table({"image": [encoded(IMAGES["0000.png"])] * rows}), tmp_path / f"in/{name}.parquet")
    once_running(lambda: disk.fail("read", "b.parquet", times=None))
    with pytest.raises(Error, match="gave up"):
        run(COPY, tmp_path / "in", batch_size=2, readers=1)
    assert sorted(results(out)) == [0, 1, 202, 203]


def test_a_missing_or_forbidden_file_fails_alone_even_if_it_was_the_sample(run, disk, folder, out, once_running):
    disk.fail("open", "0003.png", errno.EACCES, times=None)
    once_running((folder / "0000.png").unlink)
    assert run(COPY, folder).done == 4
    assert failures(out) == {
        "0000.png": "cannot be read: No such file or directory",
        "0003.png": "cannot be read: Permission denied",
    }


@pytest.mark.parametrize(("operation", "pattern"), [("read", "0003.png"), ("stat", "0003.png"), ("read", "part-*")])
def test_an_outage_on_resuming_makes_no_input_changed_and_no_part_damaged(run, disk, folder, out, operation, pattern):
    run(COPY, folder)
    os.utime(folder / "0003.png", (1, 1))
    disk.fail(operation, pattern)
    assert run(COPY, folder).already_done == 6
    assert disk.all_faults_hit
    assert not (out / "_damaged").exists()


def test_an_outage_on_resuming_hides_no_change(run, disk, folder):
    run(COPY, folder)
    shutil.copy(folder / "0000.png", folder / "0003.png")
    disk.fail("stat", "0003.png", times=1)
    disk.fail("read", "0003.png", times=1)
    with pytest.raises(InputError, match="1 of the inputs changed"):
        run(COPY, folder)
    assert disk.all_faults_hit


def test_an_input_that_is_now_forbidden_keeps_its_result(run, disk, folder, caplog):
    run(COPY, folder)
    (folder / "0003.png").chmod(0)
    disk.fail("open", "0003.png", errno.EACCES, times=None)
    assert run(COPY, folder, redo_changed=True).already_done == 6
    assert "cannot be read now, such as '0003.png'" in caplog.text


def test_a_listed_input_that_is_gone_keeps_its_result(run, folder, caplog):
    listing = write(folder, {"list.txt": b"0001.png\n0003.png"}) / "list.txt"
    run(COPY, listing)
    (folder / "0003.png").unlink()
    assert run(COPY, listing).already_done == 2
    assert "cannot be read now, such as '0003.png'" in caplog.text


@pytest.mark.parametrize(("operation", "pattern"), [("names", "out"), ("read", "0003.png"), ("move", "part-*")])
def test_an_interrupt_ends_a_wait(run, disk, folder, out, monkeypatch, operation, pattern):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(outages, "_MAX_OUTAGE_SECONDS", float("inf"))
    monkeypatch.setattr(pipeline, "_DRAIN_SECONDS", float("inf"))
    monkeypatch.setattr(outages.logger, "warning", interrupt)
    disk.fail(operation, pattern, times=None)
    with pytest.raises(KeyboardInterrupt):
        run(COPY, folder)
    assert failures(out) == {}


@pytest.mark.parametrize(
    ("kind", "transient"),
    [
        ("SERVICE_UNAVAILABLE", True),
        ("SLOW_DOWN", True),
        ("NETWORK_CONNECTION", True),
        ("UNKNOWN (HTTP status 502)", True),
        ("UNKNOWN (HTTP status 429)", True),
        ("UNKNOWN (HTTP status 400)", False),
        ("UNKNOWN (HTTP status 501)", False),
        ("ACCESS_DENIED", False),
    ],
)
def test_which_of_a_stores_answers_are_waited_out(kind, transient):
    error = OSError(f"When reading key 'a' in bucket 'b': AWS Error {kind} during GetObject operation: No.")
    assert outages.is_storage_error(error)
    assert outages.is_transient(error) == transient


@pytest.mark.parametrize("cause", ["curlCode: 35, SSL connect error: wrong version number", "curlCode: 60, SSL peer"])
def test_a_mistake_in_tls_is_not_waited_out(cause):
    assert not outages.is_transient(OSError(f"AWS Error NETWORK_CONNECTION during HeadObject operation: {cause}"))
