""".npy inputs: the rows of one file, or a file each."""

import functools
import io
import math
from dataclasses import dataclass
from tokenize import TokenError
from typing import BinaryIO, NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.jobs.sources.access import TableFile, read_failure
from clserve.jobs.sources.files import open_files
from clserve.jobs.sources.source import FileListing, InputFormat, ReadTask, Record, Records, Source, consecutive
from clserve.jobs.storage import LocalPath, StoragePath, reason

_BYTES_PER_THREAD = 4 << 20


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    start: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def read_header(file: BinaryIO) -> NpyHeader:
    """Also checks that the file is complete. Nothing is ever unpickled."""
    try:
        major, _ = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        header = NpyHeader(*read(file), file.tell())
    except (ValueError, TokenError, SyntaxError) as error:
        raise InputError(f"not a .npy file: {reason(error)}") from error
    if header.dtype.hasobject:
        raise InputError("it holds pickled objects, which are never loaded. Save an array of numbers")
    if header.dtype.kind not in "biuf":
        raise InputError(f"expected real numbers, got the dtype {header.dtype}")
    needed, size = header.start + math.prod(header.shape) * header.dtype.itemsize, file.seek(0, io.SEEK_END)
    if size < needed or min(header.shape, default=0) < 0:
        raise InputError(f"it is truncated: the shape {header.shape} needs {needed:,} bytes, and it has {size:,}")
    return header


def parse_npy(content: bytes) -> np.ndarray:
    header = read_header(io.BytesIO(content))
    return np.ndarray(header.shape, header.dtype, content, header.start, order="F" if header.fortran else "C")


@dataclass(frozen=True, eq=False)
class NpySource(Source):
    file: TableFile
    header: NpyHeader

    one_shape = True

    def read_task(self, inputs: np.ndarray) -> ReadTask:
        return functools.partial(_read_rows, self.file, self.header, inputs)

    def inputs_in_file(self, index: int) -> range:
        return range(len(self))

    def file_of(self, index: int) -> StoragePath:
        return self.file.path

    def split_points(self, inputs: np.ndarray) -> np.ndarray:
        rows = max(_BYTES_PER_THREAD // max(self.header.row_bytes, 1), 1)
        return np.arange(rows, len(inputs), rows)


def _open(listing: FileListing, *_: object) -> Source:
    from clserve.jobs.storage.arrow import numbers

    if (file := listing.single_file) is None:
        return open_files(listing)
    table = TableFile.of(file, file.stat_hash())
    try:
        with file.open() as opened:
            header = read_header(opened)
        if not header.shape:
            raise InputError("it holds one number, and no rows")
        if header.fortran and not isinstance(file, LocalPath):
            raise InputError("in Fortran order, its rows cannot be read apart. Save numpy.ascontiguousarray(array)")
    except InputError as error:
        raise InputError(f"{file}: {error}") from error.__cause__
    rows = header.shape[0]
    stat_hashes = np.broadcast_to(np.uint64(table.stat_hash), rows)
    return NpySource("arrays", str(file), numbers(np.arange(rows)), stat_hashes, table, header)


def _read_rows(file: TableFile, header: NpyHeader, rows: np.ndarray) -> Records:
    # Consecutive rows are read together, since each read from S3 is a request.
    for first, count in consecutive(rows):
        try:
            block = _read_block(file.path, header, first, count)
            file.check_unchanged()
        except (OSError, ValueError) as error:
            yield from [read_failure(file.path, error)] * count
        else:
            yield from (Record({"data": block[row, ...]}) for row in range(count))


def _read_block(file: StoragePath, header: NpyHeader, first: int, count: int) -> np.ndarray:
    if header.fortran:
        whole = np.memmap(file.path, header.dtype, "r", header.start, header.shape, order="F")
        return np.array(whole[first : first + count], order="C")
    with file.open() as opened:
        opened.seek(header.start + first * header.row_bytes)
        return np.frombuffer(opened.read(count * header.row_bytes), header.dtype).reshape(count, *header.shape[1:])


NPY = InputFormat("npy", "a .npy file", ".npy files", [".npy"], _open)
