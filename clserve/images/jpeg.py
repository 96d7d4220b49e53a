"""Reads the header of a JPEG that a device can decode. It refuses whatever libjpeg would repair, or treat specially."""

import functools
import math
import struct
from typing import NamedTuple

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI, _APP0, _APP14, _COM = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD, 0xE0, 0xEE, 0xFE
_MAX_SIDE, _MAX_MCU_BLOCKS = 65500, 10  # libjpeg's limits
_MAX_FILE_BYTES = 64 << 20
_MAX_MARKERS = 1024
_COMPONENT_FIELDS = 6


class JpegHeader(NamedTuple):
    """`jpeg_header` in image.cl. Places are offsets in the file."""

    scan: int
    scan_bytes: int  # up to the file's last EOI marker, which may be that of an appended image
    width: int
    height: int
    is_rgb: bool
    mcus_across: int
    mcus_down: int
    mcu_blocks: int
    segment_mcus: int  # between restart markers
    segments: int
    components: int
    parts: tuple[int, ...]  # three of `component` in image.cl

    def numbers(self) -> tuple[int, ...]:
        return *self[:-1], *self.parts


class _Irregular(Exception):
    pass


def read_header(file: bytes) -> JpegHeader | None:
    """None unless it is a sequential 8-bit JPEG, with one or three components in one scan."""
    if not file.startswith(b"\xff\xd8") or len(file) > _MAX_FILE_BYTES:
        return None
    try:
        return _HeaderReader(file).read()
    except (_Irregular, LookupError, struct.error):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Irregular


class _HeaderReader:
    def __init__(self, file: bytes) -> None:
        self._file = file
        self._frame = b""
        self._steps: dict[int, tuple[int, bool]] = {}  # by id, each quantization table's place, and if it has 16 bits
        self._tables: dict[int, tuple[int, int]] = {}  # by class and id, each Huffman table's start and end
        self._interval = 0
        self._is_jfif = False
        self._adobe_transform: int | None = None

    def read(self) -> JpegHeader:
        file, end = self._file, 2
        for _ in range(_MAX_MARKERS):
            prefix, marker, length = struct.unpack_from(">BBH", file, end)
            start, end = end + 4, end + 2 + length
            _require(prefix == 0xFF and start <= end <= len(file))
            if marker == _SOS:
                return self._header(file[start:end], end)
            self._read_segment(marker, start, end)
        raise _Irregular

    def _read_segment(self, marker: int, start: int, end: int) -> None:
        file = self._file
        if marker == _DHT:
            while start < end:
                count = sum(file[start + 1 : start + 17])
                _require(not file[start] & 0xEC and count <= 256)
                self._tables[file[start]] = start + 1, start + 17 + count
                start += 17 + count
            _require(start == end)
        elif marker == _DQT:
            while start < end:
                is_wide, number = divmod(file[start], 16)
                _require(is_wide <= 1 and number <= 3)
                self._steps[number] = start + 1, bool(is_wide)
                start += 129 if is_wide else 65
            _require(start == end)
        elif marker in (_SOF0, _SOF1):
            _require(not self._frame and start < end)
            self._frame = file[start:end]
        elif marker == _DRI:
            (self._interval,) = struct.unpack(">H", file[start:end])
        elif marker == _APP0:
            self._is_jfif |= end - start >= 14 and file.startswith(b"JFIF\0", start)
        elif marker == _APP14 and end - start >= 12 and file.startswith(b"Adobe", start):
            self._adobe_transform = file[start + 11]
        else:
            _require(_APP0 < marker <= _APP0 + 15 or marker == _COM)

    def _header(self, scan: bytes, start: int) -> JpegHeader:
        bits, height, width, count = struct.unpack_from(">BHHB", frame := self._frame)
        _require(bits == 8 and count in (1, 3) and len(frame) == 6 + 3 * count)
        _require(0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE)
        ids, factors, step_ids = frame[6::3], [divmod(each, 16) for each in frame[7::3]], frame[8::3]
        _require(len(scan) == 4 + 2 * count and scan[0] == count and scan.endswith(b"\0\x3f\0"))
        _require(scan[1:-3:2] == ids and len(set(ids)) == count)
        _require(all(across in (1, 2) and down in (1, 2) for across, down in factors))
        if count == 1:
            factors = [(1, 1)]  # a lone component is not interleaved
        parts = list[int]()
        for factor, step_id, table_ids in zip(factors, step_ids, scan[2:-3:2], strict=True):
            _require(not table_ids & 0xCC)
            parts += *factor, *self._steps[step_id], self._table(table_ids >> 4), self._table(0x10 | table_ids & 3)
        parts += [0] * _COMPONENT_FIELDS * (3 - count)

        widest, highest = map(max, zip(*factors, strict=True))
        mcus = math.ceil(width / (8 * widest)), math.ceil(height / (8 * highest))
        blocks, total = sum(across * down for across, down in factors), mcus[0] * mcus[1]
        interval, scan_bytes = min(self._interval or total, total), self._file.rfind(b"\xff\xd9", start) - start
        # A block takes at least two bits. So a false size is seen here, before it costs the device any memory.
        _require(blocks <= _MAX_MCU_BLOCKS and 4 * scan_bytes >= blocks * total)
        is_rgb = not self._is_jfif and (ids == b"RGB" if self._adobe_transform is None else self._adobe_transform == 0)
        segments = interval, math.ceil(total / interval)
        return JpegHeader(start, scan_bytes, width, height, is_rgb, *mcus, blocks, *segments, count, tuple(parts))

    def _table(self, key: int) -> int:
        start, end = self._tables[key]
        _require(_is_prefix_code(self._file[start : start + 16]))
        _require(key & 0x10 or max(self._file[start + 16 : end], default=0) <= 15)  # a DC symbol is a number of bits
        return start


@functools.lru_cache(64)
def _is_prefix_code(counts: bytes) -> bool:
    """Whether codes of these lengths exist, without the code of all ones, which is the padding."""
    return sum(count << shift for shift, count in enumerate(reversed(counts))) < 1 << 16
