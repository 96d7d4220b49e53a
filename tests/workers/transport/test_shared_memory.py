import gc
import mmap
import os

import numpy as np
import pytest

from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT
from clserve.workers.transport import shared_memory

X = np.arange(50_000, dtype=">f4").reshape(10, -1)[:, ::-1]
SIZE = 2 * X.nbytes


@pytest.mark.parametrize("batch", [X, {"": X, "scalar": np.array(3, np.uint8), "empty": X[:0]}], ids=type)
def test_a_result_comes_back_and_leaves_the_batch_whole_for_a_retry(batch):
    buffer = shared_memory.ShmBufferPool(True).store(batch, SIZE)
    theirs = shared_memory.map_buffer(buffer.descriptor)
    result = shared_memory.append(theirs, buffer.descriptor, -X)
    np.testing.assert_equal(shared_memory.view(buffer.memory, result), -X)
    np.testing.assert_equal(shared_memory.view(theirs, buffer.descriptor), batch)
    assert shared_memory.append(theirs, result, X) is None


@pytest.mark.parametrize("times_sent", [1, 2])
def test_only_a_buffer_that_one_worker_saw_is_used_again(times_sent):
    buffers = shared_memory.ShmBufferPool(True)
    buffer = buffers.store(X, SIZE)
    buffer.times_sent = times_sent
    buffers.recycle(buffer)
    assert (buffers.store(X, SIZE) is buffer) == (times_sent == 1)


def test_a_late_worker_cannot_reach_the_file_that_took_a_buffers_place(tmp_path):
    descriptor = shared_memory.ShmBufferPool(True).store(X, SIZE).descriptor
    gc.collect()
    with (tmp_path / "other").open("wb") as other, pytest.raises(FileNotFoundError):
        shared_memory.map_buffer(descriptor._replace(path=f"/proc/{os.getpid()}/fd/{other.fileno()}"))


def test_remote_workers_and_a_long_queue_go_through_ray():
    buffers = shared_memory.ShmBufferPool(True)
    assert shared_memory.ShmBufferPool(False).store(X, SIZE) is None
    assert [buffer is not None for buffer in [buffers.store(X, SIZE) for _ in range(65)]] == [True] * 64 + [False]


def test_a_gpu_worker_keeps_a_maps_whole_window_of_large_batches_mapped(monkeypatch):
    monkeypatch.setattr(shared_memory, "map_buffer", lambda descriptor: mmap.mmap(-1, 64 * 3 * 224 * 224 * 4))
    cache, window = (
        shared_memory.MappingCache(),
        [shared_memory.ShmDescriptor("", inode, {}, 0) for inode in range(2 * MAX_BATCHES_IN_FLIGHT["gpu"])],
    )
    mappings = [cache.get(descriptor) for descriptor in window]
    assert [cache.get(descriptor) for descriptor in window] == mappings


@pytest.mark.parametrize(("nbytes", "kept"), [(1 << 20, 8), (200 << 20, 2)], ids=["count", "bytes"])
def test_a_worker_keeps_only_its_latest_mappings(monkeypatch, nbytes, kept):
    monkeypatch.setattr(shared_memory, "map_buffer", lambda descriptor: mmap.mmap(-1, nbytes))
    cache, descriptors = shared_memory.MappingCache(), [shared_memory.ShmDescriptor("", n, {}, 0) for n in range(10)]
    mappings = {descriptor.inode: cache.get(descriptor) for descriptor in descriptors}
    hits = [cache.get(descriptor) is mappings[descriptor.inode] for descriptor in reversed(descriptors)]
    assert hits == [True] * kept + [False] * (10 - kept)
