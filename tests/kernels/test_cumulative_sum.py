import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clserve
from tests.support.guarded import examples, guarded_session, random_array
from tests.support.text import model_of


@pytest.mark.parametrize("style", ["native", "gpu"])
@examples(10)
@given(st.data(), st.sampled_from(["f4", "i8"]), st.integers(0, 1), st.integers(0, 1))
def test_any_axis_in_either_direction(style, data, dtype, exclusive, reverse):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    x, axis = random_array(0, shape, dtype), data.draw(st.integers(-len(shape), len(shape) - 1))
    proto = model_of(f"y = CumSum<exclusive={exclusive}, reverse={reverse}>(x, axis) => y", {"x": x}, axis=axis)
    lines = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    sums = np.cumsum([np.zeros_like(lines[0]), *lines], 0, dtype)
    right = np.moveaxis((sums[:-1] if exclusive else sums[1:])[:: -1 if reverse else 1], 0, axis)
    np.testing.assert_array_equal(guarded_session(style).run(clserve.load(proto), x), right, strict=True)
