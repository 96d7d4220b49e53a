"""A new input format needs only a `Source`, an `InputFormat` and an entry in `FORMATS`."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

from clserve import InputError
from clserve.jobs.sources import listing
from clserve.jobs.sources.source import InputFormat, Record, Source
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.arrow import numbers
from tests.jobs.samples import COPY, results, write


@dataclass(frozen=True, eq=False)
class ByteSource(Source):
    """Each byte of a file is an input."""

    file: StoragePath

    def read_task(self, inputs):
        return functools.partial(read_bytes, self.file, inputs)

    def file_of(self, index):
        return self.file


def read_bytes(file, inputs):
    yield from (Record({"data": x}) for x in np.frombuffer(file.read(), np.uint8)[inputs].reshape(-1, 1, 1, 1))


def open_bytes(listing, spec, model_inputs):
    file, count = listing.single_file, len(listing.single_file.read())
    return ByteSource("arrays", str(file), numbers(np.arange(count)), np.full(count, file.stat_hash(), np.uint64), file)


def test_a_new_format_is_listed_run_and_resumed(run, tmp_path, out, monkeypatch):
    raw = InputFormat("raw", "a .raw file", ".raw files", [".raw"], open_bytes)
    monkeypatch.setattr(listing, "FORMATS", (*listing.FORMATS, raw))
    write(tmp_path, {"x.raw": b"ab", "x.other": b"ab"})
    assert run(COPY, tmp_path / "x.raw").done == 2
    assert results(out) == {0: [[[97]]], 1: [[[98]]]}
    assert run(COPY, tmp_path / "x.raw").already_done == 2
    with pytest.raises(InputError, match=r"a \.parquet file, a \.raw file or a \.txt list"):
        run(COPY, tmp_path / "x.other")
