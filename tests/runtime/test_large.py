"""Batches past what the device holds at once, and requests past the limits."""

import gc
import linecache
import os
import weakref
from unittest import mock

import numpy as np
import pydantic
import pytest

from clserve import DeviceError, Session, ops
from clserve.runtime.device.capacity import Capacity
from tests.support.guarded import DEVICE, assert_matches, random_array, session

WEIGHT = random_array(0, (16, 8, 3, 3))
X = random_array(1, (11, 8, 16, 16))


def small_device(capacity):
    small = Session(DEVICE)
    small._engine._planner.capacity = capacity
    return small


@pytest.mark.parametrize("capacity", [Capacity(50_000, 2**30), Capacity(2**30, 150_000)])
def test_independent_rows_run_in_slices(capacity):
    small, op = small_device(capacity), ops.Conv(weight=WEIGHT, padding=1)
    assert len(small._engine.prepare(op, X).sliced_plan.slices) > 2
    assert_matches(small.run(op, X), op.reference(X))


@pytest.mark.parametrize(
    "op", [ops.ConvBN(weight=WEIGHT, batch_stats=True), ops.Pad(pads=[(1, 0), (0, 0), (0, 0), (0, 0)])], ids=type
)
def test_an_op_that_mixes_rows_is_refused_with_the_sizes(op):
    with pytest.raises(DeviceError, match=r"mixes rows: a tensor takes [\d,]+ bytes.* at most 50,000"):
        small_device(Capacity(50_000, 2**30)).run(op, X)


def test_one_row_that_is_too_large_is_refused_with_the_sizes():
    with pytest.raises(DeviceError, match=r"even one row.* 16,384 bytes.* at most 10,000"):
        small_device(Capacity(10_000, 2**30)).run(ops.Conv(weight=WEIGHT, padding=1), X)


def test_absurd_sizes_are_refused_without_allocating():
    with pytest.raises(pydantic.ValidationError, match="past the limit"):
        ops.Pad(pads=10**9)
    fresh = Session(DEVICE)
    with pytest.raises(DeviceError, match=r"result takes [\d,]+ bytes"):
        fresh.run(ops.Pad(pads=10**6), X)
    assert fresh._engine.memory_bytes == 0


@pytest.mark.full
def test_a_tensor_of_over_two_billion_elements():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 << 30:
        pytest.skip("needs 6 GB of memory")
    x = random_array(0, (9, 1, 2, 2), np.uint8)
    y = session().run(ops.Pad(pads=7999, mode="edge"), x)
    assert y.size > 2**31
    np.testing.assert_array_equal(y[:, :, ::15999, ::15999], x)
    assert (y[-1, 0, 8000:, 8000:] == x[-1, 0, 1, 1]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_convolution_of_over_four_billion_bytes(precision):
    op, x = ops.Conv(weight=random_array(0, (256, 4, 3, 3)), padding=1), random_array(1, (70, 256, 256, 4))
    y = session(precision).run(op, x, "NHWC")
    assert y.nbytes > 2**32
    assert_matches(y[::69], op.reference(x[::69], "NHWC"), 1e-5 if precision == "fp32" else 2e-3)


def test_a_grid_that_overhangs_a_thin_tensor_is_refused():
    with pytest.raises(DeviceError, match="4,294,967,296 elements"):
        session().run(ops.Deconv(weight=np.ones((1, 1, 1, 256)), stride=256), np.ones((1, 1, 1, 65536), np.float32))


def test_plans_do_not_keep_the_hosts_weights_alive():
    own = Session(DEVICE)
    op = ops.Conv(weight=WEIGHT)
    own.run(op, X)
    weight = weakref.ref(op.weight)
    del op
    gc.collect()
    assert weight() is None


def test_new_plans_leave_no_generated_source_behind():
    for height in range(3, 9):
        session().run(ops.Conv(weight=WEIGHT), X[:, :, :height])
    assert not [name for name in linecache.cache if "pyopencl invoker" in name]


def test_kernels_of_one_name_share_the_code_that_pyopencl_generates():
    session().run(ops.Conv(weight=WEIGHT), X)
    with mock.patch("pyopencl.invoker._generate_enqueue_and_set_args_module") as generate:
        session().run(ops.Conv(weight=WEIGHT * 3), X)
    generate.assert_not_called()


def test_a_model_over_the_weight_budget_keeps_a_plan_for_each_shape():
    own, op, other = Session(DEVICE), ops.Conv(weight=WEIGHT), ops.Conv(weight=-WEIGHT)
    planner = own._engine._planner
    planner._weight_bytes = 100
    own.run(other, X)  # on a GPU, the first call also plans a check of the tensor cores
    with mock.patch.object(planner, "_make", wraps=planner._make) as make:
        for rows in [11, 5] * 3:
            own.run(op, X[:rows])
    assert make.call_count == 2
    one_model = own._engine._memory.constant_bytes
    own.run(other, X)
    assert own._engine._memory.constant_bytes <= one_model
