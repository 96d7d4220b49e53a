import errno
import fcntl
import os

import filelock
import pytest

from clserve.locking import locked


def test_it_excludes_an_older_release_and_leaves_no_file(tmp_path):
    """The first release called `flock` on the folder."""
    descriptor = os.open(tmp_path, os.O_RDONLY)
    with locked(tmp_path):
        assert not any(tmp_path.iterdir())
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


def test_a_file_system_without_locks_is_used_unlocked(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", refuse)
    with locked(tmp_path):
        (tmp_path / "file").touch()
