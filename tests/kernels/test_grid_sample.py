import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clserve
from tests.support.guarded import assert_matches, examples, guarded_session, random_array
from tests.support.text import expected, model_of

styles = pytest.mark.parametrize("style", ["native", "gpu"])
PADDINGS = "zeros", "border", "reflection"
MODES = "linear", *(pytest.param(mode, marks=pytest.mark.full) for mode in ("nearest", "cubic"))


def sampler(x, grid, mode, padding, align_corners=0):
    node = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align_corners}>(x, grid)'
    return model_of(f"y = {node} => y", {"x": x, "grid": grid}, opset=20)


def check(style, x, grid, *settings):
    proto = sampler(x, grid, *settings)
    y = guarded_session(style).run(clserve.load(proto), {"x": x, "grid": grid})
    assert_matches(y, expected(proto, x, grid)[0], scale=np.ones_like(y))


@styles
@pytest.mark.parametrize("mode", MODES)
def test_points_inside_and_outside_the_image(style, mode):
    x, grid = random_array(0, (2, 8, 5, 7)), 2 * random_array(1, (2, 9, 4, 2))
    for padding, align_corners in itertools.product(PADDINGS, (0, 1)):
        check(style, x, grid, mode, padding, align_corners)


@styles
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", PADDINGS)
def test_no_point_reads_outside_the_image(style, mode, padding):
    """The guard regions hold NaN."""
    x = random_array(0, (1, 8, 3, 1))
    grid = np.float32(list(itertools.product([np.nan, np.inf, -np.inf, 3e9, -1e30, 0], repeat=2)))[None, None]
    y = guarded_session(style).run(clserve.load(sampler(x, grid, mode, padding)), {"x": x, "grid": grid})
    assert np.isfinite(y[..., ~np.isnan(grid[0, 0]).any(-1)]).all()
    assert np.isnan(y[..., 5]).all()


@pytest.mark.full
@styles
@examples(30)
@given(st.data(), st.sampled_from(["nearest", "linear", "cubic"]), st.sampled_from(PADDINGS), st.integers(0, 1))
def test_any_shape(style, data, mode, padding, align_corners):
    axes = 2 if mode == "cubic" else data.draw(st.integers(2, 3))  # as far as ONNX Runtime goes
    sizes = st.tuples(*[st.integers(2, 7)] * axes)
    rows, channels = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 3, 6, 32]))
    x, grid = random_array(0, (rows, channels, *data.draw(sizes))), random_array(1, (rows, *data.draw(sizes), axes))
    check(style, x, grid, mode, padding, align_corners)
