"""`run_job`: plans a job, takes the lease on its output, and computes the results that are missing there."""

import contextlib
import errno
import logging
import time
from functools import partial

import numpy as np

from clserve import cluster
from clserve.errors import InputError, WriteError
from clserve.jobs.execution.input_queue import InputQueue
from clserve.jobs.execution.pipeline import Job, Pipeline
from clserve.jobs.output.failures import FailureLog
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.manifest import read_manifest
from clserve.jobs.output.writer import PartWriter
from clserve.jobs.planning.changes import ChangeDetector
from clserve.jobs.planning.defaults import with_defaults
from clserve.jobs.planning.model import load_model
from clserve.jobs.planning.plan import JobPlan, make_plan
from clserve.jobs.planning.resuming import resume
from clserve.jobs.progress import show_progress
from clserve.jobs.sources.listing import open_source
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec, pool_arguments
from clserve.jobs.storage import StoragePath, locate, reason
from clserve.jobs.storage.outages import retry
from clserve.jobs.summary import JobStats, JobSummary
from clserve.jobs.transforms.adapter import source_inputs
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
        earlier = retry(f"read {folder}", partial(read_manifest, folder))  # first, since listing can take minutes
    except OSError as error:
        raise InputError(f"cannot read the output {folder}: {reason(error)}") from error
    model = retry("read the model", partial(load_model, spec.model, spec.model_layout, earlier))
    reading = with_defaults(spec, model)
    source = retry("read the input", partial(open_source, reading, source_inputs(reading, model.op)))
    plan = retry("read the input", partial(make_plan, spec, model, source))
    try:
        with contextlib.ExitStack() as stack:
            lease = _take_lease(folder)
            stack.callback(lease.release)
            job = retry(f"read {folder}", partial(_resume_job, spec, source, plan, lease, progress))
            _finish(spec, job, progress)
    except OSError as error:
        advice = "What it holds is safe, and the same command goes on from there"
        raise WriteError(f"cannot write to {folder}: {reason(error)}. {advice}") from error
    return job.stats.summary(len(job.failures), time.monotonic() - started)


def _take_lease(folder: StoragePath) -> Lease:
    try:
        return Lease.take(folder)
    except OSError as error:
        if error.errno not in _WRONG_PATH:
            raise
        raise InputError(f"cannot write to the output {folder}: {reason(error)}. Name another folder") from error


def _resume_job(spec: JobSpec, source: Source, plan: JobPlan, lease: Lease, progress: bool) -> Job:
    changes = ChangeDetector(source, lease, plan.reader.probes, spec.redo_changed, progress)
    manifest, missing, schemas = resume(lease, plan.manifest, source, changes)
    failures = FailureLog(lease, source, missing, spec.max_failed)
    untried = np.setdiff1d(missing, failures.earlier, assume_unique=True)
    writer = PartWriter(lease.output, manifest.job, plan.encoding)
    queue = InputQueue(untried, failures.earlier, batch_size=plan.batch_size)
    stats = JobStats(len(source), already_done=len(source) - len(missing))
    return Job(source, plan, manifest.columns, schemas, writer, lease, failures, queue, stats)


def _finish(spec: JobSpec, job: Job, progress: bool) -> None:
    try:
        if job.queue:
            counts = f"{job.stats.total - job.stats.already_done:,} of {job.stats.total:,}"
            logger.info("To do: %s inputs, in batches of %d.", counts, job.plan.batch_size)
            _execute(spec, job, progress)
    except BaseException:
        with contextlib.suppress(Exception):
            job.failures.save()
        raise
    retry(f"write to {job.lease.output}", job.failures.save)
    if not job.stats.succeeded:
        raise job.failures.stop_error("which is all of them")


def _execute(spec: JobSpec, job: Job, progress: bool) -> None:
    with contextlib.ExitStack() as stack:
        connection = cluster.acquire(spec.address, spec.start_timeout)
        stack.callback(cluster.release, connection)
        from clserve.jobs.execution.scheduler import TaskScheduler  # imports Ray

        sample = job.source.file_of(job.plan.sample)
        scheduler = retry("read the input", partial(TaskScheduler, connection, sample, job.lease.owner, spec.readers))
        pipeline = stack.enter_context(contextlib.closing(Pipeline(job, scheduler)))
        pipeline.start_reads()  # while the workers start
        pool = Pool(**pool_arguments(spec))
        stack.callback(pool.close, wait=False)
        if pool.metrics_url:
            logger.info("Metrics: %s", pool.metrics_url)
        with show_progress(job.stats.total, lambda: (job.stats.succeeded, len(job.failures)), progress) as tick:
            pipeline.run(pool, tick)
