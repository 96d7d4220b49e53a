import json

import pytest

from clserve import DeviceError, InputError
from tests.jobs.samples import CONV, COPY, classifier, photos, pixels, saved, snapshot, write


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", photos(5))


@pytest.fixture
def model(tmp_path):
    return saved(classifier(), tmp_path / "model.onnx")


def test_it_prints_the_plan_and_starts_and_writes_nothing(command, model, folder, out, monkeypatch):
    monkeypatch.delattr("clserve.cluster.acquire")
    flags = "--resize", "6x4", "--outputs", "logits", "--top-k", "2", "--address", "local", "--device", "cpu"
    done = command(model, folder, out, *flags, "--dry-run")
    assert done.exit_code == 0
    for fact in ("5 inputs, 5 to do", "--resize 6x4", "uint8 (6, 4, 3)", "logits float32 (4,)", "id, top_classes"):
        assert fact in done.stdout
    plan = json.loads(command(model, folder, out, *flags, "--dry-run", "--json", "--limit", "3").stdout)
    assert (plan["total"], plan["already_done"], plan["columns"]) == (3, 0, ["id", "top_classes", "top_scores"])
    assert not out.exists()


def test_flags_are_written_as_they_are_typed_and_one_input_is_singular(command, model, folder, out):
    flags = "--mean", "0,0.5,0.48145466", "--outputs", "logits,features", "--softmax", "--limit", "1"
    printed = command(model, folder, out, *flags, "--dry-run").stdout
    assert " ".join(flags) in printed
    assert "1 input, 1 to do" in printed


def test_it_counts_what_is_left_and_repairs_nothing(run, folder, out, capsys):
    run(COPY, folder, limit=2)
    run(COPY, folder, limit=4)
    write(folder, {"0000.png": pixels(9), "0002.png": pixels(9), "0003.png": pixels(9)})
    (folder / "0001.png").touch()
    (out / "part-0.parquet").write_bytes(b"damaged")
    before = snapshot(out), sorted(out.rglob("*"))
    with pytest.raises(InputError, match="3 of the inputs changed"):
        run(COPY, folder, dry_run=True)
    summary = run(COPY, folder, dry_run=True, redo_changed=True)
    assert (summary.total, summary.done, summary.already_done) == (5, 0, 1)
    assert "4 to do" in capsys.readouterr().out
    assert (snapshot(out), sorted(out.rglob("*"))) == before


def test_it_checks_the_device_while_the_private_ray_is_open(shared_ray, run, folder):
    with pytest.raises(DeviceError, match="no device matches"):
        run(COPY, folder, dry_run=True, device="absent")


def test_it_finds_the_mistakes_that_a_run_would(run, folder, out, tmp_path):
    run(COPY, folder)
    with pytest.raises(InputError, match="another job"):
        run(CONV, folder, dry_run=True)
    with pytest.raises(InputError, match="not a writable folder"):
        run(COPY, folder, dry_run=True, output=folder / "0000.png/out")
    with pytest.raises(InputError, match="--top-k"):
        run(COPY, folder, dry_run=True, output=tmp_path / "new", top_k=2)
    with pytest.raises(DeviceError, match="no device matches"):
        run(COPY, folder, dry_run=True, address="local", device="absent")
