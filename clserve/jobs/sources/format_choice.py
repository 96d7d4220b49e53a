"""Chooses the format that a folder or a list with several kinds of file is read for."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from clserve.jobs.sources.columns import IMAGE_SIZE, matching
from clserve.jobs.sources.shards.headers import COLUMNS
from clserve.jobs.sources.shards.source import SHARDS
from clserve.jobs.sources.source import InputFormat
from clserve.jobs.sources.tables.choice import array_columns
from clserve.jobs.sources.tables.csv import CSV
from clserve.jobs.sources.tables.json_lines import JSON_LINES
from clserve.jobs.sources.tables.parquet import PARQUET, inspect_parquet
from clserve.jobs.spec import JobSpec
from clserve.jobs.storage import StoragePath

# These often lie beside images, arrays or Parquet, as their labels or as the archives that they came in.
_SECONDARY = (SHARDS, CSV, JSON_LINES)


class Wanted(NamedTuple):
    """What a job's options say of its input."""

    columns: Sequence[str] = ()
    id_column: str | None = None
    is_text: bool = False
    model_inputs: Sequence[str] = ("",)

    @classmethod
    def of(cls, spec: JobSpec, model_inputs: Sequence[str]) -> Self:
        kept = [name for name in spec.keep_columns or () if name not in IMAGE_SIZE]
        return cls([*(spec.input_column or ()), *kept], spec.id_column, bool(spec.tokenizer), model_inputs or [""])

    def rules_out(self, candidate: InputFormat) -> bool:
        if candidate is SHARDS:
            return bool(self.id_column) or not all(matching(name, COLUMNS) for name in self.columns)
        return not candidate.has_columns and bool(self.columns or self.id_column or self.is_text)


def choose_format(
    formats: Sequence[InputFormat],
    folder: StoragePath,
    names: Collection[str],
    wanted: Wanted,
    default: InputFormat | None = None,
) -> InputFormat | None:
    """The commonest format that the options allow. Files with unknown extensions may be of the `default` one."""
    suffixes = Counter(map(suffix_of, names))
    counts = [(each, count) for each in formats if (count := sum(suffixes[suffix] for suffix in each.suffixes))]
    ranks = [(not wanted.rules_out(each), each not in _SECONDARY, each is SHARDS, count) for each, count in counts]
    if not ranks:
        return None
    chosen, _ = counts[ranks.index(max(ranks))]
    has_unknown = sum(count for _, count in counts) < len(names)
    if default and has_unknown and chosen in _SECONDARY and not wanted.rules_out(default):
        return default
    if chosen is PARQUET and suffixes[".tar"] and not wanted.rules_out(SHARDS):
        tables = sorted((name for name in names if suffix_of(name) in PARQUET.suffixes), key=_temporary_last)
        return PARQUET if _can_feed_the_model((folder / name for name in tables), wanted) else SHARDS
    return chosen


def _temporary_last(name: str) -> tuple[bool, str]:
    return "/_" in f"/{name}", name


def _can_feed_the_model(parquet: Iterable[StoragePath], wanted: Wanted) -> bool:
    """Otherwise it only describes the shards beside it, as img2dataset's does."""
    table = next((table for file in parquet if (table := inspect_parquet(file, 0, ())).groups), None)
    if table is None:
        return False
    if wanted.columns:
        return all(matching(name, table.schema.names) for name in wanted.columns)
    is_text = wanted.is_text and bool(matching("text", table.schema.names))
    return is_text or bool(array_columns(table.schema, None, wanted.model_inputs))


def suffix_of(name: str) -> str:
    """As `os.path.splitext` gives it, which would take a quarter of the time to list a large folder."""
    stem, _, suffix = name.rpartition("/")[2].rpartition(".")
    return f".{suffix.lower()}" if stem.strip(".") else ""
