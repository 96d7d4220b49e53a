"""A table's column of paths to image files."""

import functools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from clserve.errors import InputError
from clserve.jobs.sources.access import AccessError, detect_outages, read_failure, stat_hashes_of
from clserve.jobs.sources.files import IMAGES, read_ahead
from clserve.jobs.sources.source import Record, Records
from clserve.jobs.sources.tables.row_groups import RowGroup, read_blocks
from clserve.jobs.sources.tables.values import model_values
from clserve.jobs.storage import LocalPath, StoragePath, is_uri, locate
from clserve.jobs.storage.outages import retry

_MAX_PROBES = 4
_MAX_SHOWN = 60
_ROWS_TO_TELL_TEXT = 100


@dataclass(eq=False)
class ImagePaths:
    buckets: dict[str, StoragePath] = field(default_factory=dict)  # located by the driver, which has the credentials
    probes: list[StoragePath] = field(default_factory=list)  # images that existed when the job began

    def file(self, path: str, folder: StoragePath) -> StoragePath:
        """Raises `InputError` for a URL that cannot be read."""
        path = path.strip()
        is_local = isinstance(folder, LocalPath)
        if path.startswith("s3://"):
            if is_local and (bucket := path.split("/")[2]) not in self.buckets:
                self.buckets[bucket] = locate(f"s3://{bucket}")
            return (self.buckets[bucket] if is_local else folder) / path
        if path.startswith(("/", "~/")) or is_uri(path):
            return locate(path)
        return folder / path if is_local else replace(folder, path=posixpath.normpath((folder / path).path))

    def with_images(self, records: Iterable[Record | Exception], folder: StoragePath) -> Records:
        """Replaces each path with its file's content."""
        read = functools.partial(self._with_image, folder=folder)
        # The table being readable says nothing of the images' storage, so they have probes of their own.
        return detect_outages(lambda: read_ahead(read, records, self._threads(folder)), self.probes)

    def _with_image(self, record: Record | Exception, folder: StoragePath) -> Record | Exception:
        if isinstance(record, Exception) or not isinstance(path := record.fields["data"], str):
            return record
        try:
            file = self.file(path, folder)
        except InputError as error:
            return error
        try:
            return record._replace(fields={"data": file.read()})
        except (OSError, ValueError, MemoryError) as error:
            failure = read_failure(file, error, f"{path!r} cannot be read")
            if isinstance(failure, AccessError) and not self.probes:
                failure.is_confirmed = True  # none of the table's paths led to a file
            return failure

    def _threads(self, folder: StoragePath) -> int:
        return max(each.threads for each in [folder, *self.buckets.values()])

    def mix_stat_hashes(self, groups: Sequence[RowGroup], column: str, is_text: bool, hashes: np.ndarray) -> bool:
        """Adds each image's stat hash to its row's, so that resuming notices a changed image in an unchanged table.

        `is_text` is for a column of strings, which must name some file. Returns whether any row has a path.
        """
        start, examples = 0, list[tuple[str, StoragePath]]()
        for group in groups:
            if group.may_have_paths(column):
                paths = retry("read the input", functools.partial(_paths_in, group, column))
                folder = group.file.path.parent
                if is_text and not examples:
                    self._refuse_text(list(paths.values())[:_ROWS_TO_TELL_TEXT], column, group.file.path)
                examples = examples or [(path, group.file.path) for path in list(paths.values())[:1]]
                files = dict(self._files(paths, folder))
                found = np.fromiter(stat_hashes_of(files.values(), self._threads(folder)), np.uint64, len(files))
                rows = np.fromiter(files, np.int64, len(files))
                hashes[start + rows] = np.where(found != 0, hashes[start + rows] + found, 0)
                self._add_probes([files[row] for row in rows[found != 0].tolist()])
            start += group.rows
        if is_text and examples and not self.probes:
            path, table = examples[0]
            try:
                (first := self.file(path, table.parent)).kind()  # raises if access is denied
            except InputError as error:
                raise InputError(f"the column {column!r} of {table} has {path!r}: {error}") from None
            raise InputError(f"the column {column!r} of {table} names no file that exists. The first would be {first}")
        return bool(examples)

    def _files(self, paths: dict[int, str], folder: StoragePath) -> Iterator[tuple[int, StoragePath]]:
        for row, path in paths.items():
            try:
                yield row, self.file(path, folder)
            except InputError:
                continue  # its row fails when it is read

    def _add_probes(self, existing: list[StoragePath]) -> None:
        """The first image, and a few of the latest."""
        spread = existing[:: max(len(existing) // _MAX_PROBES, 1)]
        self.probes = list(dict.fromkeys([*self.probes[:1], *spread, *self.probes[1:]]))[:_MAX_PROBES]

    def _refuse_text(self, values: list[str], column: str, table: StoragePath) -> None:
        if not values or any(is_uri(each) or each.strip().lower().endswith(tuple(IMAGES.suffixes)) for each in values):
            return
        files = [file for _, file in self._files(dict(enumerate(values)), table.parent)]
        if not any(stat_hashes_of(files, table.threads)):
            raise InputError(
                f"the column {column!r} of {table} is strings that are not the paths of images, such as "
                f"{values[0][:_MAX_SHOWN]!r}. For text, give --tokenizer. To make numbers of it, give --preprocess"
            )


def _paths_in(group: RowGroup, column: str) -> dict[int, str]:
    """By row number. Rows that cannot be read are left out."""
    paths, row = dict[int, str](), 0
    for block in read_blocks((column,), [(group, np.arange(group.rows))]):
        values = [block] if isinstance(block, Exception) else model_values(block.batch[0], block.batch.schema.field(0))
        for value in values:
            if isinstance(value, str):
                paths[row] = value
            row += 1
    return paths
