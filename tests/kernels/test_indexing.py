"""Gathers and scatters on random shapes, with indices from the batch, from the model, or from both."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clserve
from clserve import InputError
from tests.support.guarded import examples, guarded_session, random_array
from tests.support.text import model_of

styles = pytest.mark.parametrize("style", ["native", "gpu"])
seeds = st.integers(0, 2**32 - 1)
REDUCTIONS = {"none": lambda old, update: update, "add": np.add, "mul": np.multiply}
REDUCTIONS |= {"max": np.maximum, "min": np.minimum}


def run(style, body, inputs, constants):
    return guarded_session(style).run(clserve.load(model_of(body, inputs, **constants)), inputs)


def random_shape(random, lowest_rank=1, highest_rank=4):
    return tuple(random.integers(1, 6, random.integers(lowest_rank, highest_rank + 1)).tolist())


def random_indices(random, shape, size):
    """They may repeat along any axis, and may count along one."""
    varying = [length if random.random() < 0.5 else 1 for length in shape]
    indices = random.integers(-size, size, varying)
    if shape and random.random() < 0.5:
        axis = random.integers(len(shape))
        counted = (np.arange(shape[axis]) * random.choice([1, 1, 1, 2, -1]) + random.choice([0, 0, 1])) % size
        indices = counted.reshape([-1 if other == axis else 1 for other in range(len(shape))])
    return np.broadcast_to(indices, shape).copy()


def either(random, **arrays):
    """Each becomes an input or a constant."""
    inputs = {name: array for name, array in arrays.items() if random.random() < 0.5}
    return inputs, {name: array for name, array in arrays.items() if name not in inputs}


def coordinate_lists(random, grid, sizes):
    """The text that joins them as `i`, the inputs and constants, and the joined indices."""
    parts = {f"c{axis}": random_indices(random, grid, size)[..., None] for axis, size in enumerate(sizes)}
    text = f"i = Concat<axis=-1>({', '.join(parts)})"
    return text, *either(random, **parts), np.concatenate(list(parts.values()), -1)


def scattered(x, positions, updates, reduction):
    y = x.copy()
    with np.errstate(over="ignore"):
        for position, update in zip(positions, updates, strict=True):
            y[position] = REDUCTIONS[reduction](y[position], update)
    return y


def check_elements(style, seed, dtype, reduction):
    random = np.random.default_rng(seed)
    x = random_array(seed, random_shape(random), dtype)
    axis, shape = int(random.integers(x.ndim)), [int(random.choice([size, size, 1 + size // 2])) for size in x.shape]
    shape[axis] = int(random.integers(1, 8))
    indices, updates = random_indices(random, tuple(shape), x.shape[axis]), random_array(seed + 1, shape, dtype)
    positions = [(*at[:axis], indices[at], *at[axis + 1 :]) for at in np.ndindex(*shape)]
    inputs, constants = either(random, i=indices)
    body = f"""x = Transpose(t) g = GatherElements<axis={axis}>(x, i)
               s = ScatterElements<axis={axis - x.ndim}, reduction="{reduction}">(x, i, u)"""
    y = run(style, body + " => g, s", {"t": x.T.copy(), "u": updates, **inputs}, constants)
    np.testing.assert_array_equal(y["g"], np.reshape([x[at] for at in positions], shape), strict=True)
    np.testing.assert_array_equal(y["s"], scattered(x, positions, updates.reshape(-1), reduction), strict=True)


def check_gather_nd(style, seed, dtype):
    random = np.random.default_rng(seed)
    x = random_array(seed, random_shape(random), dtype)
    shared = int(random.integers(x.ndim))
    grid, depth = x.shape[:shared] + random_shape(random, 0, 2), random.integers(1, x.ndim - shared + 1)
    text, inputs, constants, indices = coordinate_lists(random, grid, x.shape[shared : shared + depth])
    y = run(style, f"{text} y = GatherND<batch_dims={shared}>(x, i) => y", {"x": x, **inputs}, constants)
    picked = np.array([x[(*at[:shared], *indices[at])] for at in np.ndindex(*grid)])
    np.testing.assert_array_equal(y, picked.reshape(grid + picked.shape[1:]), strict=True)


def check_scatter_nd(style, seed, dtype, reduction):
    random = np.random.default_rng(seed)
    x = random_array(seed, random_shape(random), dtype)
    depth = random.integers(1, x.ndim + 1)
    grid = tuple(int(random.choice([*x.shape[:depth], 2])) for _ in range(random.integers(4)))
    text, inputs, constants, indices = coordinate_lists(random, grid, x.shape[:depth])
    updates = random_array(seed + 1, grid + x.shape[depth:], dtype)
    body = f'{text} y = ScatterND<reduction="{reduction}">(x, i, u) => y'
    right = scattered(x, map(tuple, indices.reshape(-1, depth)), updates.reshape(-1, *x.shape[depth:]), reduction)
    np.testing.assert_array_equal(run(style, body, {"x": x, "u": updates, **inputs}, constants), right, strict=True)


@styles
@pytest.mark.parametrize("seed", range(2))
def test_a_few_cases_of_each_operator(style, seed):
    check_elements(style, seed, "f4", "add")
    check_gather_nd(style, seed, "f4")
    check_scatter_nd(style, seed, "f4", "none")


@pytest.mark.full
@styles
@examples(60)
@given(seeds, st.sampled_from(["f4", "i8", "u1"]), st.sampled_from(list(REDUCTIONS)))
def test_gather_elements_and_scatter_elements(style, seed, dtype, reduction):
    check_elements(style, seed, dtype, reduction)


@pytest.mark.full
@styles
@examples(150)
@given(seeds, st.sampled_from(["f4", "f2", "i8"]))
def test_gather_nd(style, seed, dtype):
    check_gather_nd(style, seed, dtype)


@pytest.mark.full
@styles
@examples(150)
@given(seeds, st.sampled_from(["f4", "i8"]), st.sampled_from(["none", "none", "add"]))
def test_scatter_nd(style, seed, dtype, reduction):
    check_scatter_nd(style, seed, dtype, reduction)


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "node",
    ["GatherElements<axis=1>(x, i)", "ScatterElements<axis=1>(x, i, u)", "GatherND(x, i)", "ScatterND(x, i, v)"],
)
def test_an_index_outside_its_own_axis_is_an_error(node, index):
    """Even where the flat position would be inside the tensor."""
    x, indices = random_array(0, (4, 3)), np.int64([[0, index]])
    constants = {"u": np.ones((1, 2), np.float32), "v": np.ones(1, np.float32)}
    with pytest.raises(InputError, match=f"the index {index} for an axis of 3"):
        run("native", f"y = {node} => y", {"x": x, "i": indices}, constants)
    with pytest.raises(InputError, match="outside an axis of 3"):
        run("native", f"y = {node} => y", {"x": x}, constants | {"i": indices})
