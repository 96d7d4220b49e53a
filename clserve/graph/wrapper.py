"""The base class of the internal ops that jobs put around a model."""

from collections.abc import Mapping

from pydantic import InstanceOf, SerializeAsAny

from clserve.ops import Op
from clserve.ops.batches import may_split_rows
from clserve.ops.interface import named_inputs, returns_dict, takes_dict, takes_doubles


class Wrapper(Op):
    """By default it takes and gives what `op` does, and has its label."""

    op: SerializeAsAny[InstanceOf[Op]]

    @property
    def label(self) -> str:
        return self.name or self.op.label

    def _keeps_rows_apart(self, rank: int) -> bool:
        return may_split_rows(self.op, rank)

    @property
    def _keeps_rank(self) -> bool:
        return False

    @property
    def _inputs(self) -> Mapping[str, bool]:
        return named_inputs(self.op)

    @property
    def _takes_dict(self) -> bool:
        return takes_dict(self.op)

    @property
    def _takes_doubles(self) -> bool:
        return takes_doubles(self.op)

    @property
    def _returns_dict(self) -> bool:
        return returns_dict(self.op)
