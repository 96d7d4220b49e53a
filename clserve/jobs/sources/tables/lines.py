"""What CSV and JSON Lines share: one scan cuts a file into blocks of whole rows, which tasks then read by offset."""

import codecs
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from clserve.errors import InputError
from clserve.jobs.sources.access import TableFile, scan_files
from clserve.jobs.sources.source import FileListing, Source
from clserve.jobs.sources.tables.row_groups import RowGroup, Table
from clserve.jobs.storage import LocalPath
from clserve.jobs.storage.read_ahead import ReadAhead

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

MAX_LINE_BYTES = 16 << 20
_BLOCK_BYTES = 256 << 10


class BadLine(InputError):
    """`problem` follows the line's number in the message. `position` is in the text that was being split."""

    def __init__(self, problem: str, position: int = 0) -> None:
        super().__init__(problem)
        self.position = position


# Takes text that starts at a row, and whether the file ends there. Gives its whole rows, and the text after them.
Splitter = Callable[[str, bool], tuple[list[str], str]]


class Span(NamedTuple):
    start: int
    size: int
    encoding: str

    @classmethod
    def of_text(cls, file: ReadAhead) -> Self:
        """The whole file, but for its byte order mark."""
        file.seek(0)
        encoding = json.detect_encoding(head := file.read(4)).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):
            encoding += "-le" if head.startswith(codecs.BOM_LE) else "-be"
        start = len(mark) if head.startswith(mark := "\ufeff".encode(encoding)) else 0
        return cls(start, file.size - start, encoding)


@dataclass(frozen=True)
class LineGroup(RowGroup):
    span: Span

    def joined_rows(self, opened: BinaryIO, split: Splitter) -> bytes:
        """In UTF-8, without the empty rows."""
        opened.seek(self.span.start)
        rows, _ = split(opened.read(self.span.size).decode(self.span.encoding) + "\n", True)
        if len(rows) < self.rows:
            raise ValueError("it has fewer rows than when the job began")
        return "\n".join(["", *rows[-self.rows :], ""]).encode()  # the first block may also have a header


def scan(file: ReadAhead, whole: Span, split: Splitter, line: int = 1) -> Iterator[tuple[Span, list[str]]]:
    """Yields each block and its rows. Raises `InputError`, with the line's number, at the first that is wrong."""
    start, content = file.seek(whole.start), b""
    while True:
        more = file.read(min(max(_BLOCK_BYTES, len(content)), MAX_LINE_BYTES + 1 - len(content)))
        content, is_last = content + more, not more
        try:
            text = codecs.getincrementaldecoder(whole.encoding)().decode(content, is_last)
        except UnicodeDecodeError as error:
            line += _line_count(content[: error.start].decode(whole.encoding))
            raise InputError(f"line {line:,} is not {whole.encoding.upper()} text. Save the file as UTF-8") from None
        try:
            rows, rest = split(text + "\n" * is_last, is_last)
        except BadLine as error:
            raise InputError(f"line {line + _line_count(text[: error.position]):,} {error}") from error
        size = len((text := text[: len(text) - len(rest)]).encode(whole.encoding))
        if not size and len(content) > MAX_LINE_BYTES:
            limit = f"{MAX_LINE_BYTES >> 20} MB"
            raise InputError(f"line {line:,} is longer than the limit of {limit}, or has a quote that is never closed")
        if rows:
            yield Span(start, size, whole.encoding), rows
        if is_last:
            return
        start, content, line = start + size, content[size:], line + _line_count(text)


def _line_count(text: str) -> int:
    return text.count("\n") or text.removesuffix("\r").count("\r")


def scan_tables(listing: FileListing, scan_file: Callable[[TableFile, ReadAhead], Table]) -> dict[str, Table]:
    def scanned(_: str, file: TableFile, stop: threading.Event) -> Table:
        with file.path.open() as opened:
            return scan_file(file, ReadAhead(opened, stop, isinstance(file.path, LocalPath)))

    return scan_files(listing, scanned)


def open_scanned(listing: FileListing, spec: "JobSpec", inputs: Sequence[str], tables: dict[str, Table]) -> Source:
    from clserve.jobs.sources.tables.source import open_tables  # too heavy for a read task

    return open_tables(listing, spec, inputs, lambda name, _: tables[name])
