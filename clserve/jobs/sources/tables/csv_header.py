"""Finds a CSV's header and delimiter."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from clserve.errors import InputError
from clserve.jobs.sources.columns import matching
from clserve.jobs.sources.files import IMAGES
from clserve.jobs.sources.tables.lines import Span
from clserve.jobs.storage.read_ahead import ReadAhead

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # Arrow needs one, even for a single column
_MAX_HEADER_BYTES = 127 << 10  # within the `csv` module's limit on a field
_MAX_TITLE_ROWS = 10
_END = r"(?:\r\n?|\n)"
# Excel's note of the delimiter, and empty rows.
_ABOVE_HEADER = re.compile(
    rf'(?:"?sep=([^\w"\r\n])"?[ {_DELIMITERS}]*{_END})?(?:(?:[ {_DELIMITERS}]|"")*+{_END})*+', re.I
)


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    is_quoted: bool
    start: int  # in bytes
    line: int


def read_header(file: ReadAhead, whole: Span, expected: Sequence[str]) -> Header | None:
    """None for a file without one. `expected` are the columns that the job names."""
    file.seek(whole.start)
    head = (content := file.read(_MAX_HEADER_BYTES)).decode(whole.encoding, "replace")
    if content.startswith((b"PK\3\4", b"\x1f\x8b")) or re.match(r"[^\r\n]*\0", head):
        raise InputError("it is a workbook, or compressed, and not text. Save it as CSV UTF-8")
    head += "\n" * (whole.size <= _MAX_HEADER_BYTES)
    above = _ABOVE_HEADER.match(head)
    assert above
    text, line = head[above.end() :], 1 + len(above[0].splitlines())
    if not re.search(_END, text):
        if whole.size <= _MAX_HEADER_BYTES:
            return None
        raise InputError(f"line {line:,}, its header, is longer than the limit of {_MAX_HEADER_BYTES >> 10} KB")
    first_rows = {each: _first_rows(text, each) for each in above[1] or _DELIMITERS}
    # On a tie, the first wins.
    delimiter = max(first_rows, key=lambda each: (_has(first_rows[each][0], expected), len(first_rows[each][0])))
    names = first_rows[delimiter][0]
    _check_is_header(names, first_rows, expected, line)
    if len(names) == 1 and _has(names, expected or ["text"]):  # so it is no title, and commas are part of the text
        delimiter = _NO_DELIMITER
    return Header(tuple(names), delimiter, text[0] == '"', whole.start + len(above[0].encode(whole.encoding)), line)


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    return list(itertools.islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), _MAX_TITLE_ROWS))


def _has(names: Sequence[str], expected: Sequence[str]) -> bool:
    return all(matching(name, names) for name in expected)


def _check_is_header(
    names: list[str], first_rows: dict[str, list[list[str]]], expected: Sequence[str], line: int
) -> None:
    if image := next((name for name in names if name.strip().lower().endswith(tuple(IMAGES.suffixes))), None):
        raise InputError(f"line {line:,} has {image!r}, so it is no header. Add a first line that names the columns")
    later = [row for rows in first_rows.values() for row in rows[1:]]
    if expected:
        headers = [] if _has(names, expected) else [row for row in later if _has(row, expected)]
    else:  # a spreadsheet pads a title to the table's width
        is_padded = len(names) > 1 and not any(names[1:])
        headers = [row for row in later if is_padded and len(row) == len(names) and all(row[1:])]
    if headers:
        raise InputError(
            f"line {line:,} seems to be a title, {names[0]!r}, above the header {headers[0]}. Remove what is above that"
        )
