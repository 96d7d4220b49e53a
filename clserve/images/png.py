"""Removes the PNG metadata that does not affect the pixels, so that it is never decompressed."""

import struct
from collections.abc import Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")  # where Pillow looks for one
_KEYWORD_BYTES = 80  # at most, with the terminator
_HEADER_BYTES, _CRC_BYTES = 8, 4


def without_unused_metadata(content: bytes) -> bytes:
    """Drops the colour profile, and all text but the last chunk of each keyword that can hold an orientation."""
    dropped: list[slice] = []
    kept: dict[bytes, slice] = {}
    for kind, chunk in _chunks(content):
        if kind in _TEXT:
            start = chunk.start + _HEADER_BYTES
            keyword = content[start : start + _KEYWORD_BYTES].partition(b"\0")[0]
            if keyword in kept:
                dropped.append(kept[keyword])
            if keyword in _ORIENTATION_KEYWORDS:
                kept[keyword] = chunk
            else:
                dropped.append(chunk)
        elif kind == b"iCCP":
            dropped.append(chunk)
    if not dropped:
        return content
    dropped.sort(key=lambda chunk: chunk.start)
    starts, stops = [0, *(chunk.stop for chunk in dropped)], [*(chunk.start for chunk in dropped), len(content)]
    return b"".join(content[start:stop] for start, stop in zip(starts, stops, strict=True))


def _chunks(content: bytes) -> Iterator[tuple[bytes, slice]]:
    """Ends at a chunk that is cut short, which is left for Pillow to report."""
    start = len(SIGNATURE)
    while start + _HEADER_BYTES <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        stop = start + _HEADER_BYTES + length + _CRC_BYTES
        if kind == b"IEND" or not kind.isalpha() or stop > len(content):
            return
        yield kind, slice(start, stop)
        start = stop
