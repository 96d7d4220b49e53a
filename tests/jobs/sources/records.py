"""Opens an input as a job would, and reads its records."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clserve import JobSpec
from clserve.jobs.sources.listing import open_source
from tests.jobs.in_process import sent

TEXT = {"tokenizer": "tokenizer.json"}
HOOK = {"preprocess": "hooks.py:prepare"}


def opened(given, inputs=("x",), **fields):
    return open_source(JobSpec(**{"model": "m", "input": given, "output": "o"} | fields), inputs)


def records(source, inputs=None):
    task = sent(source.read_task(np.arange(len(source)) if inputs is None else np.array(inputs)))
    with ThreadPoolExecutor(1) as reader:  # this thread already has a cursor with the first rows
        return reader.submit(list, task()).result()


def read(source, inputs=None):
    """Each record's `data`, or its fields if it has others, or its error."""
    return [
        each if isinstance(each, Exception) else each.fields["data"] if [*each.fields] == ["data"] else each.fields
        for each in records(source, inputs)
    ]


def kept(source):
    return [row for record in records(source) for row in record.kept.to_pylist()]


def next_change_time(file):
    """A file system's clock is coarse."""
    clock = file.with_name(".clock")
    clock.touch()
    while clock.stat().st_ctime_ns <= file.stat().st_ctime_ns:
        clock.touch()
