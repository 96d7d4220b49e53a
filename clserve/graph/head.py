"""Steps that follow a model on the device, such as pooling and softmax, so that only their result is downloaded."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import Field

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.graph import Value, Values, constant, values_of
from clserve.graph.tracer import BOOL, Tracer
from clserve.graph.wrapper import Wrapper
from clserve.ops.batches import Batch, Given, Specs
from clserve.ops.interface import infer, reference_of
from clserve.ops.spec import FLOAT32, Layout, is_float

EMBEDDING = "embedding"
_MASK = "attention_mask"
_SMALLEST_NORM = 1e-12  # as in PyTorch

T = TypeVar("T")


class WithHead(Wrapper):
    """Keeps some of an op's outputs, and applies the chosen steps to each, in the order of these fields."""

    outputs: Annotated[tuple[str, ...], Field(min_length=1)]  # for an op with one output, the name to give it
    pooling: Literal["mean", "cls"] | None = None  # of the one output, which is then called `embedding`
    softmax: tuple[str, ...] = ()  # the outputs that it applies to
    normalize: bool = False
    argmax: bool = False
    image_range: tuple[float, float] | None = None  # black and white, to turn floats into 8-bit pixels
    layout: Layout = "NCHW"  # which says what the last axis of a 4-D output is

    @property
    def _returns_dict(self) -> bool:
        return True

    def trace_head(self, tracer: Tracer, inputs: Values, results: Values) -> dict[str, Value]:
        outputs = {}
        for name, y in self._kept(results).items():
            try:
                outputs[EMBEDDING if self.pooling else name] = self._trace_steps(tracer, name, y, _mask_in(inputs))
            except InputError as error:
                raise InputError(f"{error}, but a row of {name!r} is {y.dtype} of shape {y.shape[1:]}") from None
        return outputs

    def _kept(self, results: T | dict[str, T]) -> dict[str, T]:
        if not isinstance(results, dict):
            return {self.outputs[0]: results}
        if missing := [name for name in self.outputs if name not in results]:
            raise InputError(f"the model has no output {missing[0]!r}")
        return {name: results[name] for name in self.outputs}

    def _trace_steps(self, tracer: Tracer, name: str, y: Value, mask: Value | None) -> Value:
        if self.pooling or name in self.softmax or self.normalize:
            if not is_float(y.dtype):
                raise InputError("--pooling, --softmax and --normalize need floats")
            y = tracer.cast(y, FLOAT32)
        if self.pooling:
            y = _pool(tracer, self.pooling, y, mask)
        if name in self.softmax:
            y = tracer.emit(p.Softmax((_softmax_axis(y.shape),)), [y], y.shape)
        if self.normalize:
            axis = self._vector_axis(y.shape)
            rms_norm = p.LayerNorm((axis,), epsilon=_SMALLEST_NORM**2 / y.shape[axis], centred=False)
            y = tracer.apply("multiply", tracer.emit(rms_norm, [y], y.shape), 1 / math.sqrt(y.shape[axis]))
        if self.argmax:
            axis = _argmax_axis(y.shape)
            classes = tracer.cast(tracer.arg_reduce(y, axis, largest=True), np.min_scalar_type(y.shape[axis] - 1))
            y = tracer.reshape(classes, y.shape[:axis] + y.shape[axis + 1 :])
        if self.image_range and is_float(y.dtype):
            y = _to_pixels(tracer, tracer.cast(y, FLOAT32), *self.image_range)
        return y

    def _vector_axis(self, shape: tuple[int, ...]) -> int:
        last = 1 if len(shape) == 4 and self.layout == "NHWC" else len(shape) - 1
        return _long_axis(shape, last, "--normalize needs vectors")

    def _infer(self, x: Given) -> Specs:
        outputs = self.trace_head(Tracer(), values_of(x), values_of(infer(self.op, x)))
        return {name: y.spec for name, y in outputs.items()}

    def _reference(self, x: Batch) -> Batch:
        outputs = {}
        for name, y in self._kept(reference_of(self.op, x)).items():
            if self.pooling == "cls":
                y = y[:, 0]
            elif self.pooling:
                is_token = (np.ones(y.shape[:2]) if (mask := _mask_in(x)) is None else mask)[..., None] != 0
                y = y.sum(1, np.float64, where=is_token) / np.maximum(is_token.sum(1), 1)
            if name in self.softmax:
                axis = _softmax_axis(y.shape)
                y = np.exp(y.astype(np.float64) - y.max(axis, keepdims=True))
                y = y / y.sum(axis, keepdims=True)
            if self.normalize:
                norm = np.linalg.norm(y.astype(np.float64), axis=self._vector_axis(y.shape), keepdims=True)
                y = y / np.maximum(norm, _SMALLEST_NORM)
            if self.argmax:
                y = y.argmax(_argmax_axis(y.shape))
            if self.image_range and is_float(y.dtype):
                y = np.rint(np.nan_to_num(np.interp(y, self.image_range, (0, 255))))
            outputs[EMBEDDING if self.pooling else name] = y
        return outputs


def _mask_in(inputs: T | Mapping[str, T]) -> T | None:
    return inputs.get(_MASK) if isinstance(inputs, Mapping) else None


def _pool(tracer: Tracer, kind: str, tokens: Value, mask: Value | None) -> Value:
    if tokens.rank != 3 or not tokens.shape[1]:
        raise InputError("--pooling needs a vector for each token")
    rows, length, width = tokens.shape
    if kind == "cls":
        pooled = tracer.slice(tokens, 1, range(1))
    elif mask is None:
        pooled = tracer.reduce("mean", tokens, [1])
    elif mask.shape != (rows, length):
        raise InputError(f"--pooling needs a vector for each element of {_MASK}, whose rows are {mask.shape[1:]}")
    else:
        # Reductions are stored in float32 in every precision, so neither sum is rounded before the division.
        is_token = tracer.cast(tracer.reshape(mask, (rows, length, 1)), BOOL)
        masked = tracer.apply("choose", is_token, tokens, constant(0, FLOAT32), dtype=FLOAT32)
        count = tracer.reduce("sum", tracer.cast(is_token, FLOAT32), [1])
        pooled = tracer.apply("divide_or_zero", tracer.reduce("sum", masked, [1]), count)
    return tracer.reshape(pooled, (rows, width))


def _to_pixels(tracer: Tracer, y: Value, black: float, white: float) -> Value:
    """NaN becomes black."""
    levels = tracer.apply("multiply", tracer.apply("subtract", y, black), 255 / (white - black))
    levels = tracer.apply("round", tracer.apply("clamp", levels, 0, 255))
    is_number = tracer.apply("equal", y, y, dtype=BOOL)
    levels = tracer.apply("choose", is_number, levels, constant(0, FLOAT32), dtype=FLOAT32)
    return tracer.cast(levels, np.dtype(np.uint8))


def _class_axis(shape: tuple[int, ...]) -> int:
    """The channels of an image, or else the last axis."""
    return 1 if len(shape) >= 4 else len(shape) - 1


def _softmax_axis(shape: tuple[int, ...]) -> int:
    return _long_axis(shape, _class_axis(shape), "--softmax needs scores for two or more classes")


def _argmax_axis(shape: tuple[int, ...]) -> int:
    if (axis := _class_axis(shape)) < 1 or shape[axis] < 2:
        raise InputError("--argmax needs scores for two or more classes")
    return axis


def _long_axis(shape: tuple[int, ...], usual: int, refusal: str) -> int:
    """`usual`, unless it has one element and a row is a vector along another axis, as in N, C, 1, 1."""
    long_axes = [axis for axis, size in enumerate(shape) if axis and size > 1]
    if usual not in long_axes and len(long_axes) != 1:
        raise InputError(refusal)
    return usual if usual in long_axes else long_axes[0]
