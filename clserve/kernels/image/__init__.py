"""The launches that decode and resize JPEGs. Sizes are data to them, so every batch runs the same programs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from clserve.graph.target import Target
from clserve.images.encoded import FILE_ALIGNMENT, PLACES, EncodedImages
from clserve.kernels.defines import Defines
from clserve.kernels.launch import ByValue, Program, ceil_div, program
from clserve.ops.spec import Layout

_PIECE_BYTES, _SPARE_WORDS = 256, 4
_ZIGZAG = sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i % 8) % 2 else i % 8))
_MOST_IMAGES, _MOST_GROUPS = 4096, 1 << 16  # in a launch

# In order of their launches, with the buffers that they take.
KERNELS = {
    "unstuff": ("records", "files", "words", "boundaries", "statuses"),
    "find_pieces": ("records", "files", "words", "boundaries", "pieces", "statuses"),
    "read_coefficients": ("records", "files", "words", "boundaries", "pieces", "coefficients", "statuses"),
    "inverse_dct": ("records", "files", "coefficients", "planes", "statuses"),
    "convert_colours": ("records", "planes", "pixels"),
    "resize_lines": ("records", "filters", "pixels", "lines"),
    "resize_into_batch": ("records", "filters", "lines", "batch"),
}


class _Buffer(NamedTuple):
    element_bytes: int
    share: float  # of the memory for decoding


_BUFFERS = {
    "files": _Buffer(1, 1 / 32),
    "words": _Buffer(4, 1 / 32),
    "boundaries": _Buffer(4, 1 / 128),
    "pieces": _Buffer(32, 1 / 128),
    "coefficients": _Buffer(128, 3 / 8),
    "planes": _Buffer(64, 3 / 16),
    "pixels": _Buffer(4, 1 / 4),
    "lines": _Buffer(4, 7 / 64),
}


class ImageLaunch(NamedTuple):
    kernel: str
    groups: tuple[int, int]
    values: tuple[ByValue, ...] = ()  # the arguments that follow its buffers


class DecodeStep(NamedTuple):
    """The JPEGs that are decoded at once."""

    records: np.ndarray
    inputs: dict[str, np.ndarray]  # by buffer
    sizes: dict[str, int]  # of the other buffers, in bytes
    launches: list[ImageLaunch]


def group_size(target: Target) -> int:
    """A CPU decodes a scan from its start, and so guesses no states."""
    return 1 if target.is_cpu else target.group_size


def programs(target: Target) -> list[Program]:
    defines: Defines = {"IS_CPU": target.is_cpu, "GROUP_SIZE": group_size(target), "PIECE_BITS": 8 * _PIECE_BYTES}
    defines |= {"SPARE_WORDS": _SPARE_WORDS, "ZIGZAG": ", ".join(map(str, _ZIGZAG))}
    return [program(f"image/{name}.cl", **defines) for name in KERNELS]


def fits(records: np.ndarray, memory_bytes: int) -> np.ndarray:
    """Whether each JPEG can be decoded in that much memory."""
    return np.asarray(_memory_needed(_elements(records), np.asarray) <= memory_bytes)


def steps(
    images: EncodedImages, records: np.ndarray, first_row: int, layout: Layout, target: Target, memory_bytes: int
) -> Iterator[DecodeStep]:
    """For records that each fit. The batch's buffer starts at `first_row`."""
    while len(records):
        ahead = records[:_MOST_IMAGES]
        elements = _elements(ahead)
        elements["files"] = np.diff(ahead["file"] + elements["files"], prepend=ahead["file"][0])  # with any gaps
        count = int(np.searchsorted(_memory_needed(elements, np.cumsum), memory_bytes, "right"))
        own = {name: each[:count] for name, each in elements.items()}
        yield _step(images, records[:count], own, first_row, _launches(images, own, layout, target))
        records = records[count:]


def _elements(r: np.ndarray) -> dict[str, np.ndarray]:
    """Each JPEG's elements in each buffer."""
    blocks = r["mcus_across"] * r["mcus_down"] * r["mcu_blocks"]
    return {
        "files": r["file_bytes"] + -r["file_bytes"] % FILE_ALIGNMENT,
        "words": r["scan_bytes"] // 4 + _SPARE_WORDS,
        "boundaries": r["segments"],
        "pieces": r["scan_bytes"] // _PIECE_BYTES + 1,
        "coefficients": blocks,
        "planes": blocks,
        "pixels": r["resize_width"] * r["resize_height"],
        "lines": r["resize_lines"] * r["resize_first_outputs"],
    }


def _memory_needed(elements: dict[str, np.ndarray], total: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    needs = [total(elements[name]) * each.element_bytes / each.share for name, each in _BUFFERS.items()]
    return np.asarray(np.max(needs, axis=0))


def _step(
    images: EncodedImages, r: np.ndarray, elements: dict[str, np.ndarray], first_row: int, launches: list[ImageLaunch]
) -> DecodeStep:
    sizes = {name: int(elements[name].sum()) * each.element_bytes for name, each in _BUFFERS.items()}
    placed = "words", "boundaries", "pieces", "coefficients", "pixels", "lines"
    starts = (np.cumsum(elements[name]) - elements[name] for name in placed)
    placement = r["file"] - r["file"][0], *starts, r["first_filter"], r["second_filter"], r["row"] - first_row
    described = r.view(np.int64).reshape(len(r), -1)[:, : -len(PLACES)]
    inputs = {
        "records": np.column_stack([described, *placement]).astype(np.int32),
        "files": images.files[r["file"][0] :][: sizes.pop("files")],
        "filters": images.filters,
    }
    return DecodeStep(r, inputs, sizes | {"statuses": 8 * len(r)}, launches)


def _launches(
    images: EncodedImages, elements: dict[str, np.ndarray], layout: Layout, target: Target
) -> list[ImageLaunch]:
    (_, height, width, channels), count = images.shape, len(elements["files"])

    def groups(items: np.ndarray | int, each: int = 1) -> tuple[int, int]:
        """Enough for the largest image, at `each` a work-item. The kernels loop where there are fewer."""
        most = ceil_div(target.compute_units if target.is_cpu else _MOST_GROUPS, count)
        return min(ceil_div(int(np.max(items)), each * group_size(target)), most), count

    strides = (channels, 1) if layout == "NHWC" else (1, height * width)
    batch_layout = height, width, channels, *strides, images.decoder.geometry.fill
    return [
        ImageLaunch("unstuff", (1, count)),
        ImageLaunch("find_pieces", (1, count)),
        ImageLaunch("read_coefficients", groups(elements["pieces"])),
        ImageLaunch("inverse_dct", groups(elements["planes"], 2)),
        ImageLaunch("convert_colours", groups(elements["pixels"], 16), (channels,)),
        ImageLaunch("resize_lines", groups(elements["lines"], 4)),
        ImageLaunch("resize_into_batch", groups(height * width, 4), (batch_layout,)),
    ]
