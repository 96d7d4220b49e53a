"""`run_job`: checks a job, takes its output, and does what is missing there."""

import contextlib
import errno
import logging
import time
from functools import partial

import numpy as np

from clserve import cluster
from clserve.errors import InputError, WriteError
from clserve.jobs.backlog import Backlog
from clserve.jobs.job import Job
from clserve.jobs.model import load_model
from clserve.jobs.output.failures import Failures
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.manifest import read_manifest
from clserve.jobs.output.writing import Writer
from clserve.jobs.places import Place, locate, reason
from clserve.jobs.places.outages import retry
from clserve.jobs.plan import Plan, make_plan
from clserve.jobs.progress import show_progress
from clserve.jobs.resuming import resume
from clserve.jobs.sources.opening import open_source
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.summary import JobSummary, Tally
from clserve.workers.pool import Pool

logger = logging.getLogger(__name__)

_WRONG_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def run_job(spec: JobSpec, *, progress: bool = False) -> JobSummary:
    """Runs the model over each input that the output has no result for. After any failure, call it again.

    Unusable inputs are counted in the summary and listed in `_failed.jsonl`; they raise nothing. `progress` shows a
    bar on standard error, or plain lines if that is no terminal.
    """
    started = time.monotonic()
    if not isinstance(spec, JobSpec):
        raise InputError(f"expected a JobSpec, got {type(spec).__name__}. For a file, use JobSpec.from_file(path)")
    folder = locate(spec.output)
    try:
        retry(f"read {folder}", partial(read_manifest, folder))  # first, since listing the inputs can take minutes
    except OSError as error:
        raise InputError(f"cannot read the output {folder}: {reason(error)}") from error
    model = retry("read the model", partial(load_model, spec.model, spec.model_layout))
    source = retry("read the input", partial(open_source, spec, list(model.op._inputs)))
    plan = retry("read the input", partial(make_plan, spec, model, source))
    try:
        with contextlib.ExitStack() as held:
            lease = _take(folder)
            held.callback(lease.release)
            job = retry(f"read {folder}", partial(_resumed, spec, source, plan, folder, lease, progress))
            _finish(spec, job, progress)
    except OSError as error:
        advice = "What it holds is safe, and the same command goes on from there"
        raise WriteError(f"cannot write to {folder}: {reason(error)}. {advice}") from error
    return job.tally.summary(len(job.failures), time.monotonic() - started)


def _take(folder: Place) -> Lease:
    try:
        return Lease.take(folder)
    except OSError as error:
        if error.errno not in _WRONG_PATH:
            raise
        raise InputError(f"cannot write to the output {folder}: {reason(error)}. Name another folder") from error


def _resumed(spec: JobSpec, source: Source, plan: Plan, folder: Place, lease: Lease, progress: bool) -> Job:
    probes = source.probes(plan.sample)
    manifest, missing = resume(
        folder, lease, plan.manifest, source, probes, redo_changed=spec.redo_changed, progress=progress
    )
    failures = Failures(folder, source, missing, spec.max_failed)
    untried = np.setdiff1d(missing, failures.earlier, assume_unique=True)
    return Job(
        source,
        probes,
        plan,
        manifest.columns,
        Writer(folder, manifest.job, plan.columns, plan.pictures),
        lease,
        failures,
        Backlog(untried, failures.earlier, batch_size=plan.batch_size),
        Tally(len(source), already_done=len(source) - len(missing)),
    )


def _finish(spec: JobSpec, job: Job, progress: bool) -> None:
    try:
        if job.backlog:
            missing = job.tally.total - job.tally.already_done
            logger.info(
                "To do: %s of %s inputs, in batches of %d.", f"{missing:,}", f"{job.tally.total:,}", job.plan.batch_size
            )
            _work(spec, job, progress)
    except BaseException:
        with contextlib.suppress(Exception):
            job.failures.save(job.lease)
        raise
    retry(f"write to {job.writer.folder}", partial(job.failures.save, job.lease))
    if not job.tally.succeeded:
        raise job.failures.verdict("which is all of them")


def _work(spec: JobSpec, job: Job, progress: bool) -> None:
    with contextlib.ExitStack() as held:
        held.callback(cluster.release, cluster.acquire(spec.address, spec.start_timeout))
        from clserve.jobs.pipeline import Pipeline  # these import Ray
        from clserve.jobs.sites import Sites

        sites = retry(
            "read the input", partial(Sites, job.source.file_of(job.plan.sample), job.lease.owner, spec.readers)
        )
        pipeline = Pipeline(job, sites)
        held.callback(pipeline.close)
        pipeline.start_reading()  # while the workers start
        pool = Pool(**spec._pool_arguments)
        held.callback(pool.close, wait=False)
        if pool.metrics_url:
            logger.info("Metrics: %s", pool.metrics_url)

        def counts() -> tuple[int, int]:
            return job.tally.succeeded, len(job.failures)

        pipeline.run(pool, held.enter_context(show_progress(job.tally.total, counts)) if progress else lambda: None)
