"""The program cache with a real driver. Whatever happens to its files, the worst outcome is a rebuild."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import clserve
from clserve import ops
from clserve.kernels.launch import program
from clserve.runtime.build import programs
from clserve.runtime.build.disk_cache import DiskCache
from clserve.runtime.device import opencl
from clserve.runtime.pocl import source as pocl_source
from clserve.runtime.session import engine_of
from tests.support.processes import answer_of, ask, start, with_linker, with_mounts

pytestmark = pytest.mark.usefixtures("pip_pocl")


def pad_in_a_new_session():
    engine, x = engine_of(clserve.Session("cpu")), np.ones((1, 1, 3, 4), np.float32)
    outcome = engine.execute(engine.prepare(ops.Pad(pads=1), x))
    np.testing.assert_array_equal(outcome.result[0, 0], np.pad(x[0, 0], 1))
    (source,) = (source for source, count in outcome.programs.items() if count)
    return source


@pytest.fixture
def entry(warm_cache, monkeypatch):
    monkeypatch.setenv("CLSERVE_CACHE_DIR", str(warm_cache))
    assert pad_in_a_new_session() == "disk"
    (path,) = warm_cache.glob("programs/*")
    return path


def test_a_truncated_entry_is_rebuilt(entry):
    entry.write_bytes(entry.read_bytes()[:-1000])
    assert [pad_in_a_new_session() for _ in range(2)] == ["compiled", "disk"]


def test_a_changed_driver_gets_entries_of_its_own(entry, monkeypatch):
    monkeypatch.setattr(opencl.cl.Device, "driver_version", "the next version")
    assert pad_in_a_new_session() == "compiled"
    assert len(list(entry.parent.iterdir())) == 2


def test_a_binary_that_the_driver_refuses_is_rebuilt(entry, monkeypatch):
    get = DiskCache.get
    # The header names the build of PoCL that made the binary.
    monkeypatch.setattr(DiskCache, "get", lambda *key: (held := get(*key)) and held[:8] + b"stranger" + held[16:])
    assert pad_in_a_new_session() == "compiled"


def test_pocl_gets_an_outlined_kernel_and_only_the_declarations_it_uses(entry):
    assert b"pad_rows_body" in entry.read_bytes()
    source, option = pocl_source.with_own_declarations("PASTE(convert_, float8)(sqrt(x));  // no tan")
    assert option
    assert [f" {name}(" in source for name in ("convert_float8", "sqrt", "tan")] == [True, True, False]


def test_a_kernel_that_uses_its_work_group_is_not_outlined():
    source = program("conv/tiled.cl").source
    assert pocl_source.outlined(source) == source


def test_a_header_that_cannot_be_found_only_costs_time(entry, monkeypatch):
    monkeypatch.setattr(pocl_source, "_HEADER", "missing.h")
    monkeypatch.setattr(pocl_source, "_header", pocl_source._header.__wrapped__)
    entry.unlink()
    assert pad_in_a_new_session() == "compiled"


@pytest.mark.full
def test_pocls_own_cache_is_neither_read_nor_written(tmp_path):
    script = """
        from clserve.runtime.device.opencl import scratch_folder

        pad()
        for path in scratch_folder().rglob("*.*"):  # what PoCL would look for, damaged
            for cache in (os.environ["POCL_CACHE_DIR"], os.environ["XDG_CACHE_HOME"] + "/pocl/kcache"):
                copy = type(path)(cache, path.relative_to(scratch_folder()))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(path.read_bytes()[:100])
        answer(os.environ["POCL_CACHE_DIR"])
    """
    theirs = tmp_path / "theirs"
    settings = {"POCL_CACHE_DIR": theirs / "set", "XDG_CACHE_HOME": theirs}
    assert ask(script, tmp_path / "cache", **settings) == str(theirs / "set")
    damaged = {path: path.stat().st_mtime_ns for path in theirs.rglob("*")}
    assert any(path.suffix == ".so" for path in damaged)
    assert ask("answer(pad())", tmp_path / "cache", **settings) == "disk"
    assert {path: path.stat().st_mtime_ns for path in theirs.rglob("*")} == damaged


@pytest.mark.full
def test_processes_fill_one_cache_at_once(tmp_path, monkeypatch):
    script = """
        import pathlib, signal, time

        signal.alarm(120)  # ends this process if another never gets ready
        session()
        folder = pathlib.Path(os.environ["CLSERVE_CACHE_DIR"])
        (folder / f"ready-{os.getpid()}").touch()
        while len(list(folder.glob("ready-*"))) < 3:
            time.sleep(0.01)
        answer(pad())
    """
    processes = [start(script, tmp_path) for _ in range(3)]
    try:
        assert "compiled" in [answer_of(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert len(list(tmp_path.glob("programs/*"))) == 1
    monkeypatch.setenv("CLSERVE_CACHE_DIR", str(tmp_path))
    assert pad_in_a_new_session() == "disk"


@pytest.mark.full
def test_a_read_only_cache_still_serves(warm_cache):
    mounts = with_mounts(f"mount --bind {warm_cache} {warm_cache}", f"mount -o remount,bind,ro {warm_cache}")
    assert ask("answer(pad(), pad('edge'))", warm_cache, mounts) == ["disk", "compiled"]
    assert len(list(warm_cache.glob("programs/*"))) == 1


@pytest.mark.full
def test_full_disks(tmp_path):
    script = """
        import contextlib, pathlib

        with_full_cache = pad()
        left = os.listdir(os.environ["CLSERVE_CACHE_DIR"] + "/programs")
        filler = pathlib.Path(os.environ["TMPDIR"], "filler")
        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(40 << 20))
        error = refusal(lambda: pad("edge"))
        filler.unlink()
        answer(with_full_cache, left, error, pad("edge"))
    """
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    mounts = with_mounts(
        f"mkdir {cache} {scratch}",
        f"mount -t tmpfs -o size=8k none {cache}",
        f"mount -t tmpfs -o size=40m none {scratch}",
    )
    with_full_cache, left, error, with_room_again = ask(script, cache, mounts, TMPDIR=scratch)
    assert (with_full_cache, left, with_room_again) == ("compiled", [], "compiled")
    assert "disk is full" in error


@pytest.mark.full
def test_no_folder_to_build_in_is_an_error(tmp_path):
    mounts = with_mounts(*(f"mount -t tmpfs -o noexec none {folder}" for folder in (tmp_path, "/dev/shm")))
    assert "Point TMPDIR" in ask("answer(refusal(clserve.Session))", tmp_path, mounts, TMPDIR=tmp_path)


@pytest.mark.full
def test_a_cleaner_may_remove_the_scratch_folder_at_any_time(warm_cache):
    script = """
        import shutil
        from clserve.runtime.device.opencl import scratch_folder

        engine, x = engine_of(session()), np.ones((1, 1, 3, 4), np.float32)
        loaded = engine.prepare(ops.Pad(pads=1), x)
        shutil.rmtree(scratch_folder())
        total = engine.execute(loaded).result.sum()
        shutil.rmtree(scratch_folder(), ignore_errors=True)
        answer(int(total), pad(), pad("edge"), str(scratch_folder()))
    """
    *results, folder = ask(script, warm_cache)
    assert results == [12, "memory", "compiled"]
    assert not Path(folder).exists()


@pytest.mark.full
def test_the_scratch_folder_stays_bounded_over_hundreds_of_programs(warm_cache):
    script = """
        import itertools, re
        from clserve.runtime.build import programs
        from clserve.runtime.device.opencl import scratch_folder

        programs._MAX_IN_MEMORY = 10
        engine, x = engine_of(session()), np.ones((1, 1, 3, 4), np.float32)
        planned = engine.prepare(ops.Pad(pads=1), x)
        (oldest,) = scratch_folder().glob("*/*/*/*/*.so")

        # One binary under many names stands in for minutes of compiling.
        cache = program_cache()
        binary = next(cache._disk._folder.iterdir()).read_bytes()[32:]
        names = ("".join(name).encode() for name in itertools.product("ABCDEFGHIJKLMNOP", repeat=3))
        cache._disk.get = lambda _: re.sub(rb"(?<=[A-P]{2}/)[A-P]{6}", lambda _: next(names) + b"AAA", binary, count=1)
        (program,) = cache._memory
        sources = {cache.get(program._replace(defines=(("NUMBER", number),)))[1] for number in range(300)}
        folders = len(list(scratch_folder().glob("*/*/program.bc")))
        answer(list(sources), folders, oldest.exists(), int(engine.execute(planned).result.sum()))
    """
    sources, folders, planned_files_stay, total = ask(script, warm_cache)
    assert sources == ["disk"]
    assert 10 <= folders <= 12
    assert planned_files_stay
    assert total == 12


@pytest.mark.full
def test_new_sizes_and_a_second_process_compile_nothing_in_the_driver_either(tmp_path):
    script = """
        weight = np.ones((8, 8, 3, 3), np.float32)
        op = ops.Sequential(ops.Conv(weight=weight, padding=1, activation="relu"), ops.MaxPool(kernel_size=2))
        engine, counts = engine_of(session()), []
        for shape in [(2, 16, 16, 8), (2, 16, 16, 8), (1, 16, 16, 8), (5, 23, 37, 8), (3, 300, 280, 8)]:
            outcome = engine.execute(engine.prepare(op, np.ones(shape, np.float32), "NHWC"))
            assert outcome.result.min() == 72
            counts.append([outcome.programs["compiled"], os.path.getsize(os.environ["LINKS"])])
        answer(counts)
    """
    links = tmp_path / "links"
    links.touch()
    counting = with_linker(tmp_path, 'case "$*" in *-shared*) printf x >> "$LINKS";; esac; exec "$LD" "$@"')
    (compiled, linked), *later = ask(script, tmp_path / "cache", LINKS=links, **counting)
    assert compiled == linked > 0
    assert later == [[0, linked]] * 4
    assert ask(script, tmp_path / "cache", LINKS=links, **counting) == [[0, linked]] * 5


def test_a_warm_call_builds_allocates_and_hashes_nothing(monkeypatch):
    session, x = clserve.Session(), np.ones((2, 16, 16, 8), np.float32)
    op = ops.Sequential(ops.Conv(weight=np.ones((8, 8, 3, 3), np.float32)), ops.MaxPool(kernel_size=2))
    calls = []

    def spy(owner, name, counts=lambda *_, **__: True):
        real = getattr(owner, name)

        def counted(*arguments, **options):
            calls.extend([name] * counts(*arguments, **options))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    spy(hashlib, "sha256")
    spy(programs, "_build")
    spy(opencl.cl, "Kernel")
    # A CPU reads the caller's array in place, through a buffer that has no memory of its own.
    spy(opencl.cl, "Buffer", lambda _, flags, *__, **___: not flags & opencl.cl.mem_flags.USE_HOST_PTR)
    cold = session.run(op, x, "NHWC")
    assert set(calls) == {"sha256", "_build", "Kernel", "Buffer"}
    calls.clear()
    np.testing.assert_array_equal(session.run(op, 2 * x, "NHWC"), 2 * cold)
    assert calls == []
