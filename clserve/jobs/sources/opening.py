"""Turns a job's INPUT into a `Source`."""

from collections.abc import Sequence

from clserve.errors import InputError
from clserve.jobs.places import reason
from clserve.jobs.sources.files import open_files
from clserve.jobs.sources.listing import list_files
from clserve.jobs.sources.npy import open_npy
from clserve.jobs.sources.parquet import open_parquet
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec


def open_source(spec: JobSpec, model_inputs: Sequence[str]) -> Source:
    try:
        listing = list_files(spec.input)
        source: Source
        if listing.kind == "parquet":
            source = open_parquet(listing, spec.input_column, spec.id_column, model_inputs)
        elif spec.input_column or spec.id_column:
            raise InputError(f"--input-column and --id-column are for Parquet, but the input is {listing.kind} files")
        elif len(model_inputs) > 1:
            raise InputError(f"the model has the inputs {list(model_inputs)}. Give it Parquet, with a column for each")
        elif listing.kind == "npy" and listing.alone:
            source = open_npy(listing.folder / next(iter(listing.stamps)))
        else:
            source = open_files(listing)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or 'the input'}: {reason(error)}") from error
    if not len(source):
        raise InputError(f"the input {source.origin} has no rows")
    return source
