"""Jobs whose reads and writes are real Ray tasks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from clserve.jobs.execution import pipeline, scheduler
from clserve.jobs.sources.files import FileSource
from tests.jobs.samples import COPY, assert_results, chw, failures, photos, pixels, results, write


@pytest.fixture
def backend(on_ray):
    pass


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", photos(6))


def test_the_driver_never_holds_a_batch_or_a_result(run, tmp_path, out, monkeypatch):
    def submit_only_refs(pool, op, batch, *options):
        assert isinstance(batch, ray.ObjectRef)
        return submit(pool, op, batch, *options)

    submit = pipeline.submit_for_ref
    monkeypatch.setattr(pipeline, "submit_for_ref", submit_only_refs)
    monkeypatch.setattr(ray, "get", lambda *_, **__: pytest.fail("the driver fetched an object"))
    images = {f"{n}.png": pixels(n, 200, 200) for n in range(3)}
    run(COPY, write(tmp_path / "in", images))
    assert_results(results(out), chw(images))


def test_tasks_reuse_their_names_their_options_and_the_pickled_reader(run, tmp_path, monkeypatch):
    calls, options = [], scheduler._read.options
    monkeypatch.setattr(scheduler._read, "options", lambda **given: calls.append(given) or options(**given))
    pickled, submit = [], scheduler.TaskScheduler._submit

    def note_reader(self, function, node, first, *rest, **given):
        if function is scheduler._read:
            pickled.append(first)
        return submit(self, function, node, first, *rest, **given)

    monkeypatch.setattr(scheduler.TaskScheduler, "_submit", note_reader)
    assert run(COPY, write(tmp_path / "in", photos(20)), batch_size=1, readers=2).done == 20
    assert len(calls) <= 2
    assert (len(pickled), len(set(map(id, pickled)))) == (20, 1)


def test_two_jobs_on_one_output_write_each_input_once(run, folder, out):
    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(run, COPY, folder, batch_size=1) for _ in range(2)]
    for job in jobs:
        if "another job is writing" not in str(job.exception()):
            job.result()
    assert sum(job.result().done for job in jobs if not job.exception()) + run(COPY, folder).done == 6
    assert_results(results(out), chw(photos(6)))


def test_an_input_that_ends_its_reader_fails_alone(run, folder, out, monkeypatch):
    read_task = FileSource.read_task

    def fatal_read_task(self, inputs):
        return (lambda: os._exit(1)) if 3 in inputs else read_task(self, inputs)

    monkeypatch.setattr(FileSource, "read_task", fatal_read_task)
    summary = run(COPY, folder)
    assert (summary.done, summary.already_done, summary.failed) == (5, 0, 1)
    assert failures(out) == {"0003.png": "the process that read it died"}
