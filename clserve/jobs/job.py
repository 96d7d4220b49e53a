"""A job that is ready to run."""

from dataclasses import dataclass

from clserve.jobs.backlog import Backlog
from clserve.jobs.output.columns import Signature
from clserve.jobs.output.failures import Failures
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.writing import Writer
from clserve.jobs.places import Place
from clserve.jobs.plan import Plan
from clserve.jobs.sources.source import Source
from clserve.jobs.summary import Tally


@dataclass(frozen=True)
class Job:
    """All that is settled before Ray is."""

    source: Source
    probes: list[Place]  # inputs that tell an outage from a fault of one file
    plan: Plan
    signature: Signature
    writer: Writer
    lease: Lease
    failures: Failures
    backlog: Backlog
    tally: Tally
