"""`clserve tune`, with real kernels and a made-up clock."""

import json
import os
from pathlib import Path

import pytest

import clserve
from clserve import Session, ops
from clserve.kernels import launch
from clserve.runtime import tuner
from tests.device.rig import assert_matches, random_array

pytestmark = pytest.mark.slow

OP = ops.Conv(weight=random_array(0, (24, 1, 3, 3)), groups=24, padding=1)
X = random_array(1, (4, 24, 12, 12))


@pytest.fixture
def tune(clserve_command, tmp_path, monkeypatch):
    """Tiles of 2x4 are made to seem the fastest, and those of 2x2 the next."""
    (programs := Path(os.environ["CLSERVE_CACHE_DIR"], "programs")).mkdir(parents=True, exist_ok=True)
    (tmp_path / "programs").symlink_to(programs)
    monkeypatch.setenv("CLSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "_fastest", lambda _, call: {(2, 4): 1.0, (2, 2): 2.0}.get(shape_in(call), 3.0))
    clserve.save(OP, spec := tmp_path / "layer.yaml")
    return lambda *flags: clserve_command("tune", str(spec), "--device=cpu", "--batch-size=4", "--size=12", *flags)


def shape_in(call):
    ((_, plan),) = call.schedule.slices
    (defines,) = (dict(program.defines) for program in plan.programs if program.kernel_name == "depthwise")
    return defines["ROWS"], defines["COLUMNS"]


def shape_in_use(x=X):
    session = Session("cpu")
    assert_matches(session.run(OP, x), OP.reference(x))
    return shape_in(session._engine.prepare(OP, x))


def test_the_winner_serves_later_sessions_for_such_layers_until_it_is_forgotten(tune, clserve_command):
    assert shape_in_use() == (1, 2)
    ended = tune()
    assert ended.exit_code == 0
    assert "Tile(rows=2, columns=4" in ended.stdout
    assert "went from 3,000.00 ms to 1,000.00 ms" in ended.stdout
    assert "Layer 1 of 1" in ended.stderr
    assert (shape_in_use(), shape_in_use(X[:3]), shape_in_use(X[:, :, 1:])) == ((2, 4), (2, 4), (1, 2))
    assert clserve_command("tune", "--forget", "--device=cpu").exit_code == 0
    assert shape_in_use() == (1, 2)


@pytest.mark.parametrize(
    "fault", ["if (c == 3 && ROWS == 2) continue;", "if (c == 3 && ROWS == 2) sums[r][c] *= 1.001f;"]
)
def test_a_faster_tile_that_is_wrong_is_rejected(tune, monkeypatch, fault):
    read, place = launch._read, "const size_t at = "
    monkeypatch.setattr(launch, "_read", lambda path: read.__wrapped__(path).replace(place, fault + place))
    monkeypatch.setattr("clserve.kernels.conv.depthwise._CPU_SHAPES", ((1, 2), (2, 4), (2, 2)))
    (finding,) = json.loads(tune("--json").stdout)["findings"]
    assert "rows=2, columns=2" in finding["tile"]
    assert ["rows=2, columns=4" in tile for tile in finding["rejected"]] == [True]
    assert shape_in_use() == (2, 2)


def test_no_time_searches_nothing_and_keeps_what_was_found(tune):
    tune()
    assert "Searched 0 of 1 distinct layers. Raise --seconds" in tune("--seconds=0").stdout
    assert shape_in_use() == (2, 4)


def test_a_damaged_store_means_the_defaults(tune, tmp_path):
    tune()
    (entry,) = (tmp_path / "tuning").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"columns=4", b"columns=2"))
    assert shape_in_use() == (1, 2)


def test_mistakes(clserve_command):
    assert clserve_command("tune").exit_code == 2
    ended = clserve_command("tune", "missing.onnx")
    assert (ended.exit_code, "missing.onnx: cannot be read" in ended.stderr) == (1, True)
