"""A model's declared inputs, and whether a tensor fits one."""

from typing import NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.tracer import Tracer
from clserve.ops.spec import Spec, float_result, is_float


class TensorInfo(NamedTuple):
    """An input or output, as a model declares it."""

    dtype: np.dtype | None  # None if it is not a tensor of numbers
    shape: tuple[int | str | None, ...] | None  # a free axis is its name, or None. So is the shape of an unknown rank


class InputSpec(NamedTuple):
    name: str
    dtype: np.dtype
    sizes: tuple[int | None, ...] | None  # None for a free axis, or in place of the tuple for an unknown rank
    computed_dtype: np.dtype  # float32 for float64, unless an integer result depends on the input
    is_parameter: bool = False  # a weight or a shape, whose data a plan depends on

    def __repr__(self) -> str:
        return f"{self.name!r}: {self.dtype} {self._shape_text}"

    @property
    def _shape_text(self) -> str:
        return "of any shape" if self.sizes is None else str(self.sizes).replace("None", "any")

    @property
    def fixed_rows(self) -> int | None:
        return self.sizes[0] if self.sizes and not self.is_parameter else None

    def takes_rows_of(self, x: Value) -> bool:
        return self.fixed_rows is None or self.fixed_rows == x.shape[0]

    def example(self, rows: int, side: int) -> Spec:
        return Spec((rows, *(size or side for size in (self.sizes or ())[1:])), self.computed_dtype)

    def accept(self, tracer: Tracer, x: Value) -> Value:
        """`x` with the declared dtype. The number of rows is not checked here."""
        first = 0 if self.is_parameter else 1
        if self.sizes is not None and (
            len(self.sizes) != x.rank
            or any(size not in (None, got) for size, got in zip(self.sizes[first:], x.shape[first:], strict=True))
        ):
            raise InputError(f"the input {self.name!r} has the shape {self._shape_text}, got {x.shape}")
        if x.data is not None and self.is_parameter and np.can_cast(x.dtype, self.dtype, "same_kind"):
            return constant(x.data.astype(self.dtype, copy=False), self.computed_dtype)
        if is_float(self.dtype):
            float_result(x.dtype)
        elif x.dtype != self.dtype and not (self.dtype.kind in "iu" and np.can_cast(x.dtype, self.dtype)):
            raise InputError(f"the input {self.name!r} is {self.dtype}, got {x.dtype}. Convert it with astype")
        return tracer.cast(x, self.computed_dtype)
