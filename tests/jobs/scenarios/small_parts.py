"""`python small_parts.py READS ARGUMENT...` is the `clserve` command, with a part for every 8 rows.

The job starts at most READS reads. If that is too few for its inputs, it never ends, so a kill cannot come too late.
"""

import sys

from clserve.cli.main import app
from clserve.jobs.execution import write_buffer
from clserve.jobs.execution.backpressure import JobBackpressure
from clserve.jobs.execution.input_queue import InputQueue

reads_left, take, can_read = int(sys.argv.pop(1)), InputQueue.take, JobBackpressure.can_read.fget


def take_and_count(queue, batch_size):
    global reads_left
    reads_left -= 1
    return take(queue, batch_size)


InputQueue.take = take_and_count
JobBackpressure.can_read = property(lambda backpressure: reads_left > 0 and can_read(backpressure))
write_buffer._PART_ROWS = 8
app()
