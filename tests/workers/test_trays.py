import gc
import mmap
import os

import numpy as np
import pytest

from clserve.workers import trays
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT

X = np.arange(50_000, dtype=">f4").reshape(10, -1)[:, ::-1]
SIZE = 2 * X.nbytes


@pytest.mark.parametrize("batch", [X, {"": X, "scalar": np.array(3, np.uint8), "empty": X[:0]}], ids=type)
def test_a_result_comes_back_and_leaves_the_batch_whole_for_a_retry(batch):
    tray = trays.Trays(True).load(batch, SIZE)
    theirs = trays.attach(tray.parcel)
    answer = trays.put(theirs, tray.parcel, -X)
    np.testing.assert_equal(trays.view(tray.memory, answer), -X)
    np.testing.assert_equal(trays.view(theirs, tray.parcel), batch)
    assert trays.put(theirs, answer, X) is None


@pytest.mark.parametrize("trips", [1, 2])
def test_only_a_tray_that_one_worker_saw_is_used_again(trips):
    store = trays.Trays(True)
    tray = store.load(X, SIZE)
    tray.trips = trips
    store.recycle(tray)
    assert (store.load(X, SIZE) is tray) == (trips == 1)


def test_a_late_worker_cannot_reach_the_file_that_took_a_trays_place(tmp_path):
    parcel = trays.Trays(True).load(X, SIZE).parcel
    gc.collect()
    with (tmp_path / "other").open("wb") as other, pytest.raises(FileNotFoundError):
        trays.attach(parcel._replace(path=f"/proc/{os.getpid()}/fd/{other.fileno()}"))


def test_remote_workers_and_a_long_queue_go_through_ray():
    store = trays.Trays(True)
    assert trays.Trays(False).load(X, SIZE) is None
    assert [tray is not None for tray in [store.load(X, SIZE) for _ in range(65)]] == [True] * 64 + [False]


def test_a_gpu_worker_keeps_a_maps_whole_window_of_large_batches_mapped(monkeypatch):
    monkeypatch.setattr(trays, "attach", lambda parcel: mmap.mmap(-1, 64 * 3 * 224 * 224 * 4))
    attached, window = (
        trays.Attached(),
        [trays.Parcel("", inode, {}, 0) for inode in range(2 * MAX_BATCHES_IN_FLIGHT["gpu"])],
    )
    mappings = [attached.attach(parcel) for parcel in window]
    assert [attached.attach(parcel) for parcel in window] == mappings
