"""The disk cache and the scratch folders, without a driver."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clserve.runtime import folders
from clserve.runtime.build.disk_cache import DiskCache

PAYLOAD = bytes(range(256)) * 4


def overwrite_with_another_entry(path):
    DiskCache(path.parent).put("another key", PAYLOAD)
    (other,) = set(path.parent.iterdir()) - {path}
    other.replace(path)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "one byte changed": lambda path: path.write_bytes(path.read_bytes().replace(b"abc", b"abd", 1)),
    "foreign": lambda path: path.write_bytes(b"\x7fELF" * 100),
    "another key's": overwrite_with_another_entry,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a dangling link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    cache = DiskCache(tmp_path)
    cache.put("key", PAYLOAD)
    DAMAGE[damage](*tmp_path.iterdir())
    assert cache.get("key") is None
    cache.put("key", PAYLOAD)
    assert cache.get("key") == PAYLOAD


def test_a_file_in_place_of_the_folder_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file")
    for key in "ab":
        cache.put(key, PAYLOAD)
        assert cache.get(key) is None
    (record,) = caplog.records
    assert "CLSERVE_CACHE_DIR" in record.getMessage()


def test_the_least_recently_used_go_first_and_other_files_never(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=int(3.5 * len(PAYLOAD)))
    (tmp_path / "notes.bin").write_bytes(PAYLOAD * 10)
    abandoned = tmp_path / f"{'0' * 64}.killed.tmp"
    abandoned.write_bytes(PAYLOAD)
    os.utime(abandoned, (0, 0))
    for age, key in enumerate("abc", 1):
        cache.put(key, PAYLOAD)
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.put("d", PAYLOAD)
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
    assert (tmp_path / "notes.bin").exists()
    assert not abandoned.exists()


def test_writers_that_race_and_trim_never_show_a_partial_entry(tmp_path):
    limit = 5 * len(PAYLOAD)

    def churn(_):
        cache, seen = DiskCache(tmp_path, limit), set()
        for step in range(60):
            cache.put(str(step % 8), PAYLOAD)
            seen.add(cache.get(str(step % 8)))
        return seen

    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(churn, range(4))) - {None} == {PAYLOAD}
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit


def test_scratch_folders_of_killed_processes_are_removed_and_live_ones_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(folders.tempfile, "tempdir", str(tmp_path))
    live, orphan = folders.make_scratch_folder(), tmp_path / "clserve-build-orphan"
    orphan.mkdir()
    for folder in (live, orphan):
        os.utime(folder, (time.time() - 3600,) * 2)
    new = folders.make_scratch_folder()
    assert set(tmp_path.iterdir()) == {live, new}
