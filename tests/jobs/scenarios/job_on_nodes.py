"""A job on three nodes, of which one cannot see its files and one is lost, and then on a disk that fills up."""

import tests.support.nodes as nodes  # isort: split

import ctypes
import logging
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from clserve import Error, JobSpec, run_job
from clserve.jobs.execution import scheduler, write_buffer
from clserve.jobs.execution.pipeline import Pipeline
from tests.jobs.samples import COPY, assert_results, chw, failures, pixels, results, write

HOME = Path(tempfile.mkdtemp())
IMAGES = {f"{number:03}.png": pixels(number, 100, 100) for number in range(160)}  # a batch is too large to be inlined
_CLONE_NEWNS = 0x20000


def mount(folder, options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


def start_blind_node(head):
    """On a thread of its own, whose mounts its children inherit."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    mount(HOME, "size=1m")
    return nodes.start_node(head)


def check_lost_and_blind_nodes(doomed, blind):
    placed, on, add, start_reads = Counter(), scheduler._on_node, write_buffer.WriteBuffer.add, Pipeline.start_reads

    def has_read_and_written():
        return placed[doomed.node_id, scheduler._read] and placed[doomed.node_id, scheduler._write]

    def note_placement(task, node, **options):
        placed[node, task] += 1
        return on(task, node, **options)

    def read_in_step_at_first(self):
        """Otherwise the first worker to have compiled can finish the job, and the doomed node has no part in it."""
        is_waiting = self._scheduler._file_checks or self._in_flight["read"] or self._in_flight["compute"]
        if has_read_and_written() or not is_waiting:
            start_reads(self)

    def kill_once_it_has_done_all_its_jobs(self, node, batch, nbytes):
        add(self, node, batch, nbytes)
        if node == doomed.node_id and has_read_and_written() and not placed["kill"]:
            placed["kill"] = 1
            nodes.kill_node(doomed)  # with a result that is not yet in a part

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_on_node", note_placement)
        patch.setattr(Pipeline, "start_reads", read_in_step_at_first)
        patch.setattr(write_buffer.WriteBuffer, "add", kill_once_it_has_done_all_its_jobs)
        patch.setattr(write_buffer, "_PART_ROWS", 8)
        summary = run_job(JobSpec(model=COPY, input=HOME / "in", output=HOME / "out", batch_size=4))
    assert placed["kill"], placed
    assert {key[1] for key in placed if key[0] == blind.node_id} == {scheduler._sees_files}
    assert (summary.done, summary.failed) == (len(IMAGES), 0)
    assert_results(results(HOME / "out"), chw(IMAGES))


def check_full_disk():
    (disk := HOME / "disk").mkdir()
    mount(disk, "size=2m")
    write_buffer._PART_ROWS = 8
    spec = JobSpec(model=COPY, input=HOME / "in", output=disk / "out", batch_size=4, workers=1)
    with pytest.raises(Error, match="No space left on device"):
        run_job(spec)
    kept = len(results(disk / "out"))
    assert 0 < kept < len(IMAGES)
    mount(disk, "remount,size=64m")
    assert (run_job(spec).already_done, failures(disk / "out")) == (kept, {})
    assert_results(results(disk / "out"), chw(IMAGES))


logging.basicConfig()
write(HOME / "in", IMAGES)
head = nodes.start_node()
with ThreadPoolExecutor(1) as thread:
    blind_node, doomed_node = thread.submit(start_blind_node, head).result(), nodes.start_node(head)
    ray.init(head.gcs_address)
    check_lost_and_blind_nodes(doomed_node, blind_node)
    check_full_disk()
