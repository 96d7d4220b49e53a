"""Batches of images whose JPEGs are left for a device to decode. They stand in for uint8 arrays."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.images.decoder import ImageDecoder
from clserve.images.jpeg import JpegHeader, read_header
from clserve.images.opening import jpeg_orientation, pillow_limits
from clserve.images.resize_plan import Resize, ResizePlan, plan_resize

UINT8 = np.dtype(np.uint8)
FILE_ALIGNMENT = 16
PLACES = "file", "file_bytes", "first_filter", "second_filter", "row"
# A JPEG in a batch: its header, its resize, and where its file, filters and result are.
RECORD = np.dtype(
    [
        *((name, np.int64) for name in JpegHeader._fields[:-1]),
        ("parts", np.int64, 18),
        *((f"resize_{name}", np.int64) for name in ResizePlan._fields),
        *((name, np.int64) for name in PLACES),
    ]
)


class UnreadableImages(InputError):
    """`reasons` says why, by each one's position in its batch."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = dict(sorted(reasons.items()))

    def __str__(self) -> str:
        (position, why), *others = self.reasons.items()
        positions = ", ".join(str(other) for other, _ in others[:10]) + ", ..." * (len(others) > 10)
        return f"the image at position {position} is unreadable: {why}" + f". So are those at {positions}" * bool(
            others
        )


class EncodedImage(NamedTuple):
    """A JPEG whose header has been read. It has the shape and dtype of its pixels."""

    file: bytes
    header: JpegHeader
    resize: Resize
    shape: tuple[int, int, int]
    dtype: np.dtype = UINT8

    @property
    def nbytes(self) -> int:
        """Of its file or of its pixels, whichever takes more."""
        return max(len(self.file), math.prod(self.shape))


@dataclass(frozen=True)
class DeferringDecoder:
    """Like the `ImageDecoder`, but gives an `EncodedImage` for a file that a device can decode."""

    decoder: ImageDecoder
    is_forced: bool = False

    def __call__(self, row: dict[str, Any]) -> EncodedImage | np.ndarray:
        decoder, file = self.decoder, row["data"]
        if not (decoder.channels in (1, 3) and isinstance(file, bytes) and (header := read_header(file))):
            return decoder(row)
        try:
            with pillow_limits(decoder.max_pixels):
                orientation = jpeg_orientation(file)
            upright = (header.width, header.height) if orientation > 4 else (header.height, header.width)
            steps = decoder.steps(*upright)
        except Exception:  # the host decoder words the error
            return decoder(row)
        if not (resize := plan_resize(steps, orientation, decoder.interpolation)):
            return decoder(row)
        row["height"], row["width"] = upright
        return EncodedImage(file, header, resize, (*steps.size, decoder.channels))

    def stack(self, rows: Sequence[EncodedImage | np.ndarray]) -> "EncodedImages":
        return replace(EncodedImages.of(self.decoder, rows, rows[0].shape), is_forced=self.is_forced)


@dataclass(frozen=True, eq=False)
class EncodedImages:
    """It holds only arrays, which Ray sends without pickling them."""

    decoder: ImageDecoder
    shape: tuple[int, ...]  # rows, height, width, channels
    records: np.ndarray  # of the JPEGs, in order of their rows
    files: np.ndarray
    filters: np.ndarray
    pixels: Mapping[int, np.ndarray]  # of the other rows
    host_seconds: float = 0  # that a worker has spent on them
    is_forced: bool = False  # even a CPU is to use its kernels

    dtype, ndim = UINT8, 4

    @classmethod
    def of(
        cls, decoder: ImageDecoder, rows: Sequence[EncodedImage | np.ndarray], shape: tuple[int, ...]
    ) -> "EncodedImages":
        """`shape` is that of each row."""
        records, files, end, pixels = [], list[bytes](), 0, {}
        tables, table_starts, table_end = [np.empty(0, np.int32)], dict[int, int](), 0
        for number, row in enumerate(rows):
            if isinstance(row, np.ndarray):
                pixels[number] = row
                continue
            for table in row.resize.filters:
                if id(table) not in table_starts:  # images of one size share them
                    tables.append(table.ravel())
                    table_starts[id(table)], table_end = table_end, table_end + table.size
            places = end, len(row.file), *(table_starts[id(table)] for table in row.resize.filters), number
            records.append((*row.header.numbers(), *row.resize.plan, *places))
            files += row.file, bytes(-len(row.file) % FILE_ALIGNMENT)
            end += len(row.file) + len(files[-1])
        arrays = np.array(records, np.int64).ravel().view(RECORD), np.frombuffer(b"".join(files), UINT8)
        return cls(decoder, (len(rows), *shape), *arrays, np.concatenate(tables), pixels)

    @classmethod
    def read(cls, decoder: ImageDecoder, files: Iterable[bytes], defers: bool) -> "EncodedImages":
        """Raises `InputError` unless all give pixels of one shape."""
        started, decode = time.perf_counter(), DeferringDecoder(decoder) if defers else decoder
        rows = list(_decoded(decode, dict(enumerate(files))).values())
        for position, row in enumerate(rows):
            if row.shape != rows[0].shape:
                first, other = ("{}x{}".format(*each.shape) for each in (rows[0], row))
                raise InputError(
                    f"a batch's images must come out at one size, but the first is {first} and the one at position "
                    f"{position} is {other}. Give crop, or a height and a width as resize"
                )
        return replace(cls.of(decoder, rows, rows[0].shape), host_seconds=time.perf_counter() - started)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.records, self.files, self.filters, *self.pixels.values()))

    def decode_on_host(self, records: np.ndarray) -> dict[int, np.ndarray]:
        """Those JPEGs' pixels, by their rows."""
        places = records[["row", "file", "file_bytes"]].tolist()
        return _decoded(self.decoder, {row: self.files[start : start + size].tobytes() for row, start, size in places})

    def to_array(self) -> np.ndarray:
        """Decodes them all on the host."""
        batch = np.empty(self.shape, UINT8)
        for row, pixels in (*self.pixels.items(), *self.decode_on_host(self.records).items()):
            batch[row] = pixels
        return batch


def _decoded(decode: ImageDecoder | DeferringDecoder, files: dict[int, bytes]) -> dict[int, Any]:
    rows, reasons = {}, {}
    for position, file in files.items():
        try:
            rows[position] = decode({"data": file})
        except InputError as error:
            reasons[position] = str(error)
    if reasons:
        raise UnreadableImages(reasons)
    return rows
