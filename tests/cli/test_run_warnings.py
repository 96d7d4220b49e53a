import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from clserve.cli.main import app


@pytest.mark.parametrize(("free", "warns"), [(64 << 20, True), (1 << 40, False)])
def test_a_job_warns_of_a_small_dev_shm(free, warns, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    done = CliRunner().invoke(app, ["run", *(str(tmp_path / name) for name in ("missing.onnx", "in", "out"))])
    assert ("Warning: /dev/shm has only 64 MiB free" in done.stderr) == warns
    assert ("--shm-size" in done.stderr) == warns
    assert done.stdout == ""
