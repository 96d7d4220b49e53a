"""`numpy.pad`."""

import numpy as np

from clserve.bench.sides import Effort, Side, Workload, host_side
from clserve.ops import Pad
from clserve.ops.interface import pad_pairs


class NumpyPad:
    name = "NumPy"
    version = np.__version__

    def __init__(self, effort: Effort) -> None:
        self._effort = effort

    def sides(self, work: Workload) -> dict[str, Side]:
        op = work.op
        if not isinstance(op, Pad) or op.value != 0:
            return {}
        pairs = [pad_pairs(op, 4)["NCHW".index(axis)] for axis in work.layout]
        return {self.name: host_side(lambda: np.pad(work.batch, pairs, op.mode), work, self._effort)}
