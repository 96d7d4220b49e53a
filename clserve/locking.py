"""Advisory locks on folders.

The lock is on the folder itself, so it leaves no lock file among a user's files, and every release takes the same one.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for the folder's lock. Proceeds without it where folders cannot be locked, as on Windows and some NFS."""
    from filelock import lock_descriptor, unlock_descriptor

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            lock_descriptor(descriptor, poll_interval=0.005)
            stack.callback(unlock_descriptor, descriptor)  # closing is not enough if a forked child shares it
        yield
