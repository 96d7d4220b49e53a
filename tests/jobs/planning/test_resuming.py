"""A second run does what is missing, and mixes nothing."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clserve
from clserve import InputError, JobSpec, ops
from clserve.jobs.execution import pipeline
from clserve.jobs.sources.source import checksum
from tests.jobs.samples import COPY, assert_results, chw, failures, photos, pixels, results, snapshot, write

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", photos(6))


@pytest.fixture(autouse=True)
def a_part_for_each_batch(monkeypatch):
    monkeypatch.setattr("clserve.jobs.execution.write_buffer._PART_ROWS", 1)


def counts(summary):
    return summary.done, summary.already_done, summary.failed


def test_added_inputs_are_picked_up_and_failed_ones_tried_again(run, folder, out):
    write(folder, {"0006.png": b"", "never.png": b""})
    assert counts(run(COPY, folder, batch_size=4)) == (6, 0, 2)
    parts = {path: content for path, content in snapshot(out).items() if path.suffix == ".parquet"}
    assert counts(run(COPY, folder)) == (0, 6, 2)
    assert counts(run(COPY, write(folder, photos(3, start=6)), batch_size=2, workers=1)) == (3, 6, 1)
    assert_results(results(out), chw(photos(9)))
    assert failures(out).keys() == {"never.png"}
    assert snapshot(out).items() >= parts.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": ops.Pad(pads=1)}, "the model is not the same"),
        ({"resize": 4}, "resize was not set, and is 4"),
        ({"mean": 0.5}, r"mean was not set, and is \[0.5\]"),
        ({"precision": "fp16"}, "precision was not set, and is fp16"),
        ({"images": "png"}, "images was not set"),
    ],
)
def test_another_model_or_preprocessing_is_refused(run, folder, out, change, message):
    run(COPY, folder)
    before, change = snapshot(out), dict(change)
    with pytest.raises(InputError, match=message):
        run(change.pop("model", COPY), write(folder, photos(1, start=6)), **change)
    assert snapshot(out) == before


def test_a_changed_input_is_refused_until_its_result_may_be_replaced(run, folder, out):
    run(COPY, folder, batch_size=2)
    changed = {name: pixels(seed) for seed, name in enumerate(["0000.png", "0001.png", "0004.png"], 100)}
    before = snapshot(out)
    with pytest.raises(InputError, match=r"3 of the inputs changed .* such as '0000.png'"):
        run(COPY, write(folder, changed))
    assert snapshot(out) == before
    assert counts(run(COPY, folder, redo_changed=True)) == (3, 3, 0)
    assert_results(results(out), chw(photos(6) | changed))
    assert counts(run(COPY, folder)) == (0, 6, 0)


def test_copied_inputs_are_not_changed_ones_but_other_inputs_are_refused(run, folder, tmp_path, out, caplog):
    run(COPY, folder)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert counts(run(COPY, copy)) == (0, 6, 0)
    (copy / "0002.png").unlink()
    assert counts(run(COPY, copy)) == (0, 5, 0)
    assert "no longer there, such as '0002.png'" in caplog.text
    with pytest.raises(InputError, match="holds results for"):
        run(COPY, write(tmp_path / "other", photos(2, start=50)))
    assert_results(results(out), chw(photos(6)))


@pytest.fixture
def compared(monkeypatch):
    """The checksums that the driver works out."""
    sums = []
    monkeypatch.setattr(
        "clserve.jobs.planning.changes.checksum", lambda record: sums.append(checksum(record)) or sums[-1]
    )
    return sums


def test_touched_inputs_are_compared_once_and_a_later_change_is_still_caught(run, folder, out, compared):
    run(COPY, folder)
    for names, total in [(photos(4), 4), ({}, 4), (photos(2, start=3), 6), ({}, 6)]:
        for name in names:
            os.utime(folder / name, (total, total))
        assert (counts(run(COPY, folder)), len(compared)) == ((0, 6, 0), total)
    assert_results(results(out), chw(photos(6)))
    (out / "_verified").write_bytes(b"damaged")
    assert (counts(run(COPY, folder)), len(compared)) == ((0, 6, 0), 11)
    with pytest.raises(InputError, match=r"1 of the inputs changed .* such as '0001.png'"):
        run(COPY, write(folder, {"0001.png": pixels(99)}))


def test_a_comparison_shows_its_progress_and_is_resumed_after_an_interrupt(run, tmp_path, out, monkeypatch, capsys):
    table = pa.table({"x": np.arange(300.0).reshape(-1, 1, 1, 1).tolist()})
    pq.write_table(table, file := tmp_path / "x.parquet", row_group_size=10)
    run(COPY, file)
    os.utime(file, (1, 1))

    def interrupt_at_the_last(record):
        if record.fields["data"].item() == 299:
            raise KeyboardInterrupt
        return checksum(record)

    monkeypatch.setattr("clserve.jobs.planning.changes.checksum", interrupt_at_the_last)
    spec = JobSpec(model=COPY, input=file, output=out)
    with pytest.raises(KeyboardInterrupt):
        clserve.run_job(spec, progress=True)
    assert " of 300" in capsys.readouterr().err
    seen = []
    monkeypatch.setattr(
        "clserve.jobs.planning.changes.checksum",
        lambda record: seen.append(record.fields["data"].item()) or checksum(record),
    )
    assert (clserve.run_job(spec).already_done, seen) == (300, [299])


def test_rows_added_to_a_table_are_picked_up_and_shifted_ones_are_noticed(run, tmp_path, out):
    rows = np.arange(6 * 12, dtype=np.uint8).reshape(6, 3, 2, 2)
    (tables := tmp_path / "tables").mkdir()

    def save(name, some):
        pq.write_table(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(some)}), tables / name)

    save("b.parquet", rows[1:4])
    run(COPY, tables)
    save("b.parquet", rows[1:])
    assert counts(run(COPY, tables)) == (2, 3, 0)
    save("a.parquet", rows[:1])
    with pytest.raises(InputError, match="5 of the inputs changed"):
        run(COPY, tables)
    run(COPY, tables, redo_changed=True)
    assert_results(results(out), dict(enumerate(rows)))


@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
def test_a_table_that_is_rewritten_under_a_job_gives_no_rows_the_wrong_ids(run, tmp_path, name, monkeypatch):
    def save(rows):
        np.save(tmp_path / "x.npy", rows)
        pq.write_table(pa.table({"x": rows.tolist()}), tmp_path / "x.parquet")

    save(np.zeros((4, 1, 1, 1), np.uint8))
    begin = pipeline.Pipeline.__init__
    monkeypatch.setattr(pipeline.Pipeline, "__init__", lambda *given: save(np.ones((9, 1, 1, 1))) or begin(*given))
    with pytest.raises(clserve.Error, match=r"4 inputs failed, which is all of them.*changed or went away"):
        run(COPY, tmp_path / name)


def test_a_deleted_or_damaged_part_is_made_again_and_a_strangers_is_refused(run, folder, out):
    run(COPY, folder, batch_size=2)
    first, second, _ = out.glob("*.parquet")
    first.unlink()
    second.write_bytes(cut := second.read_bytes()[:-20])
    assert counts(run(COPY, folder)) == (4, 2, 0)
    assert_results(results(out), chw(photos(6)))
    assert (out / "_damaged" / second.name).read_bytes() == cut
    pq.write_table(pa.table({"id": ["x"]}), out / "mine.parquet")
    with pytest.raises(InputError, match=r"mine\.parquet was not written by this job"):
        run(COPY, folder)


def test_a_copied_part_is_refused(run, folder, out):
    run(COPY, folder, batch_size=2)
    part = min(out.glob("part-*"))
    shutil.copy(part, out / "part-z.parquet")
    with pytest.raises(InputError, match=rf"2 of the inputs more than once, .* in .*{part.name} and part-z\.parquet"):
        run(COPY, folder)


def test_files_that_are_spelt_from_another_place_do_not_get_a_second_row(run, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    run(COPY, ["in/0000.png", "in/0001.png"])
    assert counts(run(COPY, ["in/0001.png", "in/0002.png"])) == (1, 1, 0)
    with pytest.raises(InputError, match="holds results for a list of files in in/"):
        run(COPY, [folder / "0001.png", folder / "0002.png"])


def test_a_job_stops_when_most_inputs_fail_and_gets_past_them_when_run_again(run, folder, out):
    write(folder, {f"--{number:03}.png": b"junk" for number in range(250)})
    with pytest.raises(clserve.Error, match=r"stopped after 1\d\d inputs failed.*not an image"):
        run(COPY, folder, batch_size=10)
    assert 100 <= len(failures(out)) < 200
    with pytest.raises(clserve.Error, match="stopped after"):
        run(COPY, folder, batch_size=10)
    assert counts(run(COPY, folder))[2] == len(failures(out)) == 250
    assert_results(results(out), chw(photos(6)))
    with pytest.raises(clserve.Error, match="more than --max-failed 5"):
        run(COPY, folder, max_failed=5)
    assert len(failures(out)) == 250


def test_an_interrupted_job_first_writes_what_is_finished(run, folder, out, monkeypatch):
    monkeypatch.setattr("clserve.jobs.execution.write_buffer._PART_ROWS", 100)

    def interrupt(self, succeeded):
        if succeeded:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("clserve.jobs.output.failures.FailureLog.check", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(COPY, folder, batch_size=1)
    assert run(COPY, folder).already_done >= 1
    assert_results(results(out), chw(photos(6)))


def test_a_job_spec_and_an_output_of_version_1_still_open_and_resume(backend, tmp_path):
    """These files were written by the first release. Never write them again."""
    shutil.copytree(STORED / "v1", home := tmp_path / "v1")
    spec = JobSpec.from_file(home / "job.yaml")
    before = results(home / "out", "top_labels")
    assert before == {"0.png": ["red", "green"], "1.png": ["blue", "green"]}
    assert failures(home / "out").keys() == {"2.png"}
    write(home / "in", {"2.png": np.full((4, 4, 3), (0, 200, 100), np.uint8)})
    assert counts(clserve.run_job(spec)) == (1, 2, 0)
    assert results(home / "out", "top_labels") == before | {"2.png": ["green", "blue"]}

    manifest = json.loads((home / "out/_job.json").read_text())
    (home / "out/_job.json").write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(InputError, match=r"format version 3.*Upgrade clserve"):
        clserve.run_job(spec)
