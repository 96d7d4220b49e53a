"""What a job says about a model that takes its scales from each batch."""

import numpy as np
import onnx
import pytest

from clserve import JobSpec, run_job
from tests.support.graphs import GraphBuilder
from tests.support.quantizing import quantized


@pytest.mark.parametrize(
    ("rows", "batch_size", "warns"), [("batch", None, True), (3, None, True), ("batch", 1, False), (1, None, False)]
)
def test_it_warns_unless_each_batch_is_one_row(rows, batch_size, warns, tmp_path, caplog):
    g = GraphBuilder()
    onnx.save(quantized(g.model(g.linear(g.input(rows, 4), 4, 4)), "dynamic"), model := tmp_path / "model.onnx")
    np.save(inputs := tmp_path / "rows.npy", np.ones((9, 4), np.float32))
    run_job(JobSpec(model=model, input=inputs, output=tmp_path / "out", batch_size=batch_size, dry_run=True))
    assert ("is dynamically quantized" in caplog.text) == warns
