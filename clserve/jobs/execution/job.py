"""What the stages of a running job share."""

from typing import NamedTuple

from clserve.jobs.execution.input_queue import InputQueue
from clserve.jobs.output.failures import FailureLog
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.widening import PartSchemas
from clserve.jobs.output.writer import PartWriter
from clserve.jobs.planning.plan import JobPlan
from clserve.jobs.sources.source import Source
from clserve.jobs.summary import JobStats
from clserve.jobs.transforms.columns import OutputSchema


class Job(NamedTuple):
    """A job that is planned, holds its lease, and knows which inputs are left."""

    source: Source
    plan: JobPlan
    output_schema: OutputSchema
    part_schemas: PartSchemas
    writer: PartWriter
    lease: Lease
    failures: FailureLog
    queue: InputQueue
    stats: JobStats
