"""Batches in the forms that users pass, through a plain `Session`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clserve import InputError, Session, ops
from tests.support.guarded import DEVICE, LAYOUTS, assert_matches, random_array, session

CONV = ops.Conv(weight=random_array(0, (16, 8, 3, 3)), padding=1)
OPS = [CONV, ops.Pad(pads=2, mode="edge"), ops.MaxPool(kernel_size=3, stride=2, padding=1)]
X = random_array(1, (2, 8, 8, 8))


def shifted(x, nbytes):
    memory = np.zeros(x.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + nbytes
    moved = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def memory_mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


class TensorLike:
    """What matters of a PyTorch tensor that tracks gradients: it converts only once detached."""

    def __init__(self, array, detached=False):
        self.array, self.detached = array, detached

    def detach(self):
        return TensorLike(self.array, True)

    def __array__(self, dtype=None, copy=None):
        assert self.detached
        return self.array


FORMS = {
    "transposed": lambda x, _: x.swapaxes(2, 3),
    "sliced": lambda x, _: np.repeat(x, 2, axis=3)[..., ::2],
    "reversed": lambda x, _: x[::-1, :, ::-1],
    "broadcast": lambda x, _: np.broadcast_to(x[:1, :, :1], x.shape),
    "Fortran": lambda x, _: np.asfortranarray(x),
    "big-endian": lambda x, _: x.astype(">f4"),
    "read-only": lambda x, _: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x, _: shifted(x, 1),
    "aligned to elements only": lambda x, _: shifted(x, 4),
    "memory-mapped": memory_mapped,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.label)
@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_result_of_a_clean_copy(form, op, layout, tmp_path):
    x = FORMS[form](X, tmp_path)
    clean = np.array(x, np.float32, order="C")
    y = session().run(op, x, layout)
    assert (type(y), y.dtype, y.flags.c_contiguous) == (np.ndarray, np.float32, True)
    np.testing.assert_array_equal(y, session().run(op, clean, layout))
    np.testing.assert_array_equal(x, clean)


@pytest.mark.parametrize("batch", [TensorLike(X), X.tolist(), X.astype(np.float64), {"x": X}], ids=type)
def test_what_is_not_a_float32_array(batch):
    y = session().run(CONV, batch)
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, session().run(CONV, X))


@pytest.mark.gpu
def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).to(memory_format=torch.channels_last).requires_grad_()
    op = ops.Conv(weight=torch.nn.Parameter(torch.tensor(CONV.weight)), padding=1)
    np.testing.assert_array_equal(session().run(op, x), session().run(CONV, X))


@pytest.mark.parametrize("op", [*OPS, ops.GlobalAvgPool(), ops.ConvBN(weight=CONV.weight, batch_stats=True)], ids=type)
def test_no_rows_give_no_rows(op):
    assert session().run(op, X[:0]).shape == (0, *op.reference(X).shape[1:])


def test_results_stay_valid_and_writable():
    own, op = Session(DEVICE), ops.Pad(pads=0)
    inputs = [random_array(seed, (4, 8, 64, 64)) for seed in range(8)]
    views = [own.run(op, x)[1:] for x in inputs]  # only a view keeps each result's memory
    del own
    gc.collect()
    for x, view in zip(inputs, views, strict=True):
        np.testing.assert_array_equal(view, x[1:])
        assert not np.shares_memory(view, x)
        view += 1


def test_threads_share_a_session():
    def work(seed):
        op, x = OPS[seed % 3], random_array(seed, (1 + seed % 4, 8, 20 + seed % 5, 30))
        assert_matches(session().run(op, x), op.reference(x))

    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(work, range(200)))) == 200


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (X[0], "lone image, add a batch axis"),
        (X[None], "4-D batch of images, got a 5-D"),
        (X[:, :5, :, :7], "expected 8 channels, got 5"),
        (np.zeros((2, 9, 9, 8), np.float32), 'pass layout="NHWC"'),
        (np.zeros((2, 9, 9, 8), np.uint8), 'pass layout="NHWC".*ops.Normalize'),
        (X.astype(np.uint8), "ops.Normalize"),
        (X.astype(np.complex64), "got complex64"),
        (X[:, :, :2, :7], "height of 2 .* too small"),
        ("photo.jpg", "array of numbers"),
        ({"a": X, "b": X}, "one input"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_before_the_device_is_used(batch, message):
    fresh = Session(DEVICE)
    with pytest.raises(InputError, match=message):
        fresh.run(ops.Conv(weight=CONV.weight), batch)
    assert fresh._engine.memory_bytes == len(fresh._engine._planner._programs._memory) == 0
    assert_matches(fresh.run(CONV, X), CONV.reference(X))


def test_a_warm_call_does_not_wait_for_another_threads_planning():
    expected = session().run(CONV, X)
    with ThreadPoolExecutor(1) as thread, session()._engine._planning:
        np.testing.assert_array_equal(thread.submit(session().run, CONV, X).result(60), expected)
