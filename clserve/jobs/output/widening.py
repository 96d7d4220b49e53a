"""Keeps all parts at one schema, though a hook's first rows may not show its columns' types.

They may hold None, empty lists, or integers where floats follow. The parts with such rows are rewritten.
"""

from collections import defaultdict

import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.parts import encode_part, read_part
from clserve.jobs.storage import StoragePath
from clserve.jobs.transforms.postprocessing import common_schema, widened


class PartSchemas:
    """Each schema here has only the postprocessor's columns."""

    def __init__(self) -> None:
        self.widest: pa.Schema | None = None
        self._parts = defaultdict[pa.Schema, list[StoragePath]](list)

    def admit(self, schema: pa.Schema) -> bool:
        """Whether a part with this schema can join the others."""
        try:
            self.widest = common_schema(self.widest, schema)
        except InputError:
            return False
        return True

    def add(self, part: StoragePath, schema: pa.Schema) -> None:
        self._parts[schema].append(part)

    def take_narrow(self) -> list[StoragePath]:
        """The parts to rewrite, and then to add again."""
        return [part for schema in list(self._parts) if schema != self.widest for part in self._parts.pop(schema)]


def widen_part(lease: Lease, part: StoragePath, schema: pa.Schema) -> None:
    table, job, ledger = read_part(part)
    columns = {name: table[name] for name in table.column_names if name not in schema.names}
    columns |= {field.name: widened(table[field.name], field.type) for field in schema}
    lease.publish(part, encode_part(pa.Table.from_arrays(list(columns.values()), list(columns)), job, ledger))
