"""Relays the driver's connection to the private Ray's object store: `store_relay.py LISTENER_FD STORE DRIVER_PID`.

Ray's core ends its process, with no exception, when a read or write on that socket fails, and no setting prevents
it. So the driver talks to this process, which outlives the store. It then answers with zeros, which Ray takes for
an invalid reply, and raises. Only requests and descriptors pass through here: arrays are in shared memory.

It runs as a script, on the standard library alone. A thread would not do, since Ray may hold the GIL while it waits.
"""

import contextlib
import os
import selectors
import signal
import socket
import sys
from collections.abc import Iterator

_CHUNK_BYTES = 1 << 16
_MAX_DESCRIPTORS = 16
_DRIVER_CHECK_SECONDS = 0.2


def main(listener: socket.socket, store_path: str, driver_pid: int) -> None:
    next(_ready(driver_pid, listener))
    driver, _ = listener.accept()
    with socket.socket(socket.AF_UNIX) as store, contextlib.suppress(OSError):
        store.connect(store_path)
        for source in _ready(driver_pid, driver, store):
            if not _forward(source, store if source is driver else driver):
                break
    driver.setblocking(False)
    with contextlib.suppress(ConnectionError):
        _answer_with_zeros(driver, driver_pid)


def _forward(source: socket.socket, target: socket.socket) -> bool:
    """False once the source is closed."""
    data, descriptors, _, _ = socket.recv_fds(source, _CHUNK_BYTES, _MAX_DESCRIPTORS)
    if not descriptors:
        target.sendall(data)
        return bool(data)
    # A descriptor comes with one byte. Sent with the previous reply, it would be lost: Ray reads that without recvmsg.
    target.sendall(data[:-1])
    socket.send_fds(target, [data[-1:]], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    return True


def _answer_with_zeros(driver: socket.socket, driver_pid: int) -> None:
    for _ in _ready(driver_pid, driver, events=selectors.EVENT_READ | selectors.EVENT_WRITE):
        with contextlib.suppress(BlockingIOError):
            driver.send(bytes(_CHUNK_BYTES))
        with contextlib.suppress(BlockingIOError):
            if not driver.recv(_CHUNK_BYTES):
                return


def _ready(driver_pid: int, *sockets: socket.socket, events: int = selectors.EVENT_READ) -> Iterator[socket.socket]:
    """Yields each socket when it is ready. Exits when the driver does, since a fork could keep its sockets open."""
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, events, each)
        while os.getppid() == driver_pid:
            yield from (key.data for key, _ in selector.select(_DRIVER_CHECK_SECONDS))
    sys.exit()


if __name__ == "__main__":
    # systemd and Slurm signal all of a job's processes at once, and the driver may handle that and go on.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
