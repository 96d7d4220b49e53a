"""The list of input formats, and `open_source`, which turns a job's INPUT into a `Source`."""

from collections.abc import Sequence

from clserve.errors import InputError
from clserve.jobs.sources import files, npy, parquet
from clserve.jobs.sources.listing import FileLister
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.storage import reason

FORMATS = (files.IMAGES, npy.NPY, parquet.PARQUET)  # the first is assumed for a list of files with unknown extensions


def open_source(spec: JobSpec, model_inputs: Sequence[str]) -> Source:
    try:
        listing = FileLister(FORMATS).list_files(spec.input)
        name, has_columns = listing.format.name, listing.format.has_columns
        if not has_columns and (spec.input_column or spec.id_column):
            raise InputError(f"--input-column and --id-column are for Parquet, but the input is {name} files")
        if not has_columns and len(model_inputs) > 1:
            raise InputError(f"the model has the inputs {list(model_inputs)}. Give it Parquet, with a column for each")
        source = listing.format.open(listing, spec, model_inputs)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or 'the input'}: {reason(error)}") from error
    if not len(source):
        raise InputError(f"the input {source.origin} has no rows")
    return source
