"""`run_job(spec, pool=pool)`."""

import json

import pytest

from clserve import Error, InputError, JobSpec, Pool, run_job
from tests.jobs.samples import COPY, assert_results, chw, photos, results, write
from tests.support.workload import CONV, assert_right, batches


@pytest.fixture
def spec(tmp_path, out):
    return JobSpec(model=COPY, input=write(tmp_path / "in", photos(5)), output=out)


def test_jobs_use_the_pool_and_leave_it_open_even_if_they_fail(job_pool, spec, out, tmp_path, monkeypatch):
    monkeypatch.delattr("clserve.workers.service.Service")  # so that no other pool can open
    workers = job_pool.workers
    assert run_job(spec.model_copy(update={"workers": 7, "limit": 2}), pool=job_pool).done == 2
    write(tmp_path / "in", {"bad.png": b"bad"})
    with pytest.raises(Error, match="--max-failed"):
        run_job(spec.model_copy(update={"max_failed": 0}), pool=job_pool)
    assert run_job(spec, pool=job_pool).failed == 1
    assert_results(results(out), chw(photos(5)))
    assert_right(job_pool.map(CONV, batches(2)), batches(2))
    assert job_pool.workers == workers


def test_the_output_records_the_pools_precision(shared_ray, spec, out):
    with Pool(1, "cpu", "fp16") as pool:
        with pytest.raises(InputError, match="asks for fp32, but the pool runs in fp16"):
            run_job(spec.model_copy(update={"precision": "fp32"}), pool=pool)
        run_job(spec, pool=pool)
    assert json.loads((out / "_job.json").read_text())["settings"]["precision"] == "fp16"
    with pytest.raises(Error, match="closed"):
        run_job(spec, pool=pool)
    with pytest.raises(InputError, match="must be an open Pool"):
        run_job(spec, pool=2)
