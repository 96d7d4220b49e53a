"""The activation function that a convolution applies to its result."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from clserve.ops.fields import Real, plain
from clserve.ops.frozen import Frozen

Kind = Literal["relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu", "hardswish", "gelu", "clip"]
_Bound = Annotated[float, Field(strict=True), BeforeValidator(plain)]
_DEFAULT_SLOPE = 0.01


class Activation(Frozen):
    """An activation with parameters: `slope` for `leaky_relu`, `min` and `max` for `clip`."""

    kind: Kind
    slope: Real = _DEFAULT_SLOPE
    min: _Bound | None = None
    max: _Bound | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.slope != _DEFAULT_SLOPE and self.kind != "leaky_relu":
            raise ValueError(f"slope belongs to 'leaky_relu', not to {self.kind!r}")
        bounded = self.min is not None or self.max is not None
        if bounded and self.kind != "clip":
            raise ValueError(f"min and max belong to 'clip', not to {self.kind!r}")
        if self.kind == "clip" and not bounded:
            raise ValueError("'clip' needs a bound: pass Activation(kind='clip', min=..., max=...)")
        if (bounds := clamp_bounds(self)) and not bounds[0] <= bounds[1]:
            raise ValueError(f"min must be a number no greater than max, got {self.min} and {self.max}")
        return self


ActivationField = Annotated[
    Activation | None, BeforeValidator(lambda value: {"kind": value} if isinstance(value, str) else value)
]


def clamp_bounds(activation: Activation | None) -> tuple[float, float] | None:
    """The range that the activation clamps to, or None if it does more than clamp."""
    match activation:
        case None:
            return -math.inf, math.inf
        case Activation(kind="relu"):
            return 0.0, math.inf
        case Activation(kind="relu6"):
            return 0.0, 6.0
        case Activation(kind="clip", min=low, max=high):
            return -math.inf if low is None else low, math.inf if high is None else high
    return None


def activate(activation: Activation | None, x: np.ndarray) -> np.ndarray:
    """The float64 reference."""
    if bounds := clamp_bounds(activation):
        return np.asarray(np.clip(x, *bounds))
    assert activation is not None
    with np.errstate(over="ignore", invalid="ignore"):
        match activation.kind:
            case "leaky_relu":
                y = np.where(x < 0, x * activation.slope, x)
            case "sigmoid":
                y = 1 / (1 + np.exp(-x))
            case "tanh":
                y = np.tanh(x)
            case "silu":
                y = x / (1 + np.exp(-x))
            case "hardswish":
                y = x * np.clip(x + 3, 0, 6) / 6
            case _:
                y = x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
    return y
