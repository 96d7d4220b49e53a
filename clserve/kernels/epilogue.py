"""An epilogue with its operands on the device, as the macros and arguments that include/epilogue.cl takes."""

import itertools
from typing import NamedTuple

from clserve.graph.expression import Epilogue, may_overflow_half
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import Defines, expression_defines, operand_entry
from clserve.kernels.launch import ByValue, Constant, Memory, divisor
from clserve.kernels.tensor import Order, Tensor, merged_axes, row_major
from clserve.ops.spec import Spec

_MOST_AXES = 3  # of an operand's rows, once merged: enough for any broadcast over images


class BoundEpilogue(NamedTuple):
    epilogue: Epilogue
    operands: tuple[Tensor, ...] = ()  # with the result's shape, and its channels as their last axis

    @property
    def residuals(self) -> list[int]:
        """The operands that are read in full, with evenly spaced rows."""
        return [index for index, x in enumerate(self.operands) if x.pitch(row_major(len(x.shape))) and _rank(x)]

    def stored(self, y: Output) -> Output:
        """`y` with the dtype that the epilogue's result needs."""
        if self.epilogue.dtype is not None:
            return y.stored_as(self.epilogue.dtype)
        sources = [i if x == "tensor" else x for i, x in enumerate(self.epilogue.operands)]
        return y.unrounded() if may_overflow_half(self.epilogue.expression, sources) else y

    def defines(self) -> Defines:
        entries = (operand_entry(i, x.dtype, "float", x.strides[-1], _rank(x)) for i, x in enumerate(self.operands))
        return epilogue_defines(self.epilogue) | {"OPERANDS(X)": " ".join(entries)}

    def arguments(self) -> tuple[Memory | Constant | ByValue, ...]:
        """EPILOGUE_PARAMETERS."""
        return *(x.memory for x in self.operands), (epilogue_numbers(self.epilogue), *map(_layout, self.operands))


def epilogue_defines(epilogue: Epilogue) -> Defines:
    tensors, numbers = itertools.count(), itertools.count()
    texts = [
        f"value{next(tensors)}" if x == "tensor" else x if x == "accumulator" else f"NUMBER({next(numbers)})"
        for x in epilogue.operands
    ]
    counts = {"TENSOR_COUNT": next(tensors), "NUMBER_COUNT": max(next(numbers), 1)}
    return expression_defines(epilogue.expression, texts) | counts


def epilogue_numbers(epilogue: Epilogue) -> ByValue:
    return tuple(float(x) for x in epilogue.operands if not isinstance(x, str)) or 0.0


def bind_epilogue(builder: Builder, epilogue: Epilogue, operands: list[Tensor], y: Spec, order: Order) -> BoundEpilogue:
    """`order` ends with the result's channel axis. An operand is copied only if it cannot be read where it is."""

    def readable(x: Tensor) -> Tensor:
        view = x.expanded(y.shape).transposed(order)
        if view.strides[-1] and not builder.has_aligned_rows(view):
            x = convert(builder, x, order)
        if len(_row_axes(x.expanded(y.shape).transposed(order))) > _MOST_AXES:
            x = convert(builder, x.expanded(y.shape), order)
        return x.expanded(y.shape).transposed(order)

    return BoundEpilogue(epilogue, tuple(map(readable, operands)))


def _row_axes(x: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each, from the fastest to the slowest."""
    return [(size, stride) for size, (stride,) in reversed(merged_axes(x.shape[:-1], [x.strides[:-1]]))]


def _rank(x: Tensor) -> int:
    """How many axes the kernel splits a row's index into. The choices are few, so that programs are shared."""
    axes = _row_axes(x)
    if len(axes) > 1:
        return _MOST_AXES
    return int(isinstance(x.memory, Memory) or any(stride for _, stride in axes))


def _layout(x: Tensor) -> ByValue:
    sizes, strides = zip(*[*_row_axes(x), *[(1, 0)] * _MOST_AXES][:_MOST_AXES], strict=True)
    return x.offset, strides, *map(divisor, sizes[:-1])
