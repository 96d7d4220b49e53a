"""Hopper's persistent GEMM, with each of its tiles."""

import pytest

from clserve.kernels.gemm import tma
from tests.support.guarded import guarded_session
from tests.support.text import check, parse

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tile", [*tma._WIDE, *tma._NARROW], ids=str)
def test_each_tile_at_sizes_that_fill_none(tile, monkeypatch):
    runner = guarded_session("native", None, "fp16")
    if not runner.engine.target.warpgroups:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(tma, "space", lambda *_: [tile])
    body = """m = MatMul(x, w) a = Add(m, b) g = Gelu(a) l, r = Split<axis=1, num_outputs=2>(g)
              n = MatMul(r, u) y = Add(n, l)"""
    # More tiles than multiprocessors, so that a group takes several. An unused weight keeps each tile's plan apart.
    for rows, depth, columns in ((1, 64, 64), (20_001, 200, 328)):
        weights = {"w": (depth, 2 * columns), "b": (2 * columns,), "u": (columns, columns), "tile": list(tile)}
        proto = parse(f"(float[N,{depth}] x) => (float[] y) {{{body}}}", 20, **weights)
        assert check(proto, (rows, depth), runner=runner).count("tma_gemm") == 2
