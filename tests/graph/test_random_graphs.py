"""Random graphs against ONNX Runtime.

The seeds are fixed. CLSERVE_TEST_SEEDS=1000:3000 runs those from 1,000 to 2,999 instead.
"""

import os

import numpy as np
import onnx
import pytest

import clserve
from clserve.ops.batches import each
from clserve.runtime.device.capacity import Capacity
from tests.graph.random_graphs import RandomGraph
from tests.support.guarded import FP32_LIMIT, LAYOUTS, assert_matches, guarded_session, in_layout

SEEDS = range(*map(int, os.environ.get("CLSERVE_TEST_SEEDS", "0:64").split(":")))


class AtMostTwoRows(Capacity):
    def rows_at_once(self, total, may_split, compile_for):
        assert may_split(2, total % 2 or 2)
        return 2


def check(graph, proto, batch, expected, runner, layout):
    print(onnx.printer.to_text(proto))
    results = runner.run(clserve.load(proto), {name: in_layout(x, layout) for name, x in batch.items()}, layout)
    for result, right, y in zip(each(results), expected, graph.outputs, strict=True):
        assert result.dtype == right.dtype, y.name
        if y.is_exact:
            np.testing.assert_array_equal(result, in_layout(right, layout), y.name, strict=True)
        else:
            assert_matches(result, in_layout(right, layout), FP32_LIMIT, scale=np.full(right.shape, y.scale))


def as_made(graph):
    return {x.name: x.array for x in graph.inputs}, [y.array for y in graph.outputs]


def along_any_axis(seed, runner, layout, monkeypatch):
    graph = RandomGraph(seed, rows=3, by_row=False)
    check(graph, graph.model("N"), *as_made(graph), runner, layout)


def in_slices(seed, runner, layout, monkeypatch):
    graph = RandomGraph(seed, rows=7, by_row=True)
    planner = runner.engine._planner
    monkeypatch.setattr(planner, "capacity", AtMostTwoRows(*planner.capacity))
    check(graph, graph.model("N"), *as_made(graph), runner, layout)


def exported_for_one_row(seed, runner, layout, monkeypatch):
    graph = RandomGraph(seed, rows=1, by_row=True)
    rows = [{x.name: graph.values(x.shape, x.dtype) for x in graph.inputs} for _ in range(3)]
    batch = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    expected = [np.concatenate(parts) for parts in zip(*map(graph.results, rows), strict=True)]
    check(graph, graph.model(1), batch, expected, runner, layout)


@pytest.mark.parametrize("seed", [*SEEDS[:10], *(pytest.param(seed, marks=pytest.mark.full) for seed in SEEDS[10:])])
def test_a_random_graph(seed, monkeypatch):
    way = (along_any_axis, in_slices, along_any_axis, in_slices, exported_for_one_row)[seed % 5]
    way(seed, guarded_session(("native", "gpu")[seed // 2 % 2]), LAYOUTS[seed % 2], monkeypatch)
