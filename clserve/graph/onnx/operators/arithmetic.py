"""Element-wise arithmetic, comparisons and activations."""

import functools
import math

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.dtypes import float_for
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.tracer import BOOL, Tracer
from clserve.ops.spec import FLOAT32, FLOAT64, is_float

TRAINING_DROPOUT = "dropout is in training mode; call model.eval() before you export the model"
_TRIGONOMETRIC = "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"
_EXPONENTIAL = "Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Softplus"
_AS_NAMED = *_TRIGONOMETRIC, *_EXPONENTIAL, "Abs", "Ceil", "Erf", "Floor", "HardSwish", "Round", "Sign", "Sqrt"
_FUNCTIONS = {kind: kind.lower() for kind in _AS_NAMED} | {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negate",
    "PRelu": "leaky_relu",
    "And": "minimum",
    "Or": "maximum",
    "Xor": "unequal",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "BitwiseNot": "invert",
}
_COMPARISONS = {"Equal": "equal", "Less": "less", "LessOrEqual": "at_most"}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "at_most"}
# Functions whose further operands are attributes, with their defaults.
_PARAMETRIC = {
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
}


@operator(*_FUNCTIONS)
def function(t: Tracer, node: OnnxNode, *operands: Value) -> Value:
    if node.kind in ("Erf", "Ceil", "Floor", "Round") and not is_float(operands[0].dtype):
        raise InputError(f"expected floats, got {operands[0].dtype}")
    if node.kind.startswith("Bitwise") and operands[0].dtype.kind not in "iu":
        raise InputError(f"expected integers, got {operands[0].dtype}")
    return t.apply(_FUNCTIONS[node.kind], *operands)


@operator(*_PARAMETRIC)
def parametric(t: Tracer, node: OnnxNode, x: Value) -> Value:
    name, defaults = _PARAMETRIC[node.kind]
    return t.apply(name, x, *(node.get(attribute, default) for attribute, default in defaults.items()))


@operator(*_COMPARISONS, *_MIRRORED)
def compare(t: Tracer, node: OnnxNode, a: Value, b: Value) -> Value:
    if node.kind in _MIRRORED:
        return t.apply(_MIRRORED[node.kind], b, a, dtype=BOOL)
    return t.apply(_COMPARISONS[node.kind], a, b, dtype=BOOL)


@operator("Not")
def logical_not(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("equal", x, False)


@operator("IsNaN")
def is_nan(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("unequal", x, x, dtype=BOOL)


@operator("IsInf")
def is_infinite(t: Tracer, node: OnnxNode, x: Value) -> Value:
    positive, negative = node.get("detect_positive", 1), node.get("detect_negative", 1)
    if positive and negative:
        return t.apply("equal", t.apply("abs", x), math.inf, dtype=BOOL)
    return t.apply("equal", x, math.inf if positive else -math.inf if negative else math.nan, dtype=BOOL)


@operator("Where")
def where(t: Tracer, node: OnnxNode, condition: Value, a: Value, b: Value) -> Value:
    return t.apply("choose", condition, a, b, dtype=a.dtype)


@operator("Div")
def divide(t: Tracer, node: OnnxNode, a: Value, b: Value | float) -> Value:
    return t.apply("divide" if is_float(a.dtype) else "quotient", a, b)


@operator("Reciprocal")
def reciprocal(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("divide", 1, x)


@operator("Mod")
def remainder(t: Tracer, node: OnnxNode, a: Value, b: Value) -> Value:
    truncated = t.apply("fmod" if is_float(a.dtype) else "remainder", a, b)
    return truncated if node.get("fmod") else t.apply("with_sign_of_divisor", truncated, b)


@operator("Pow")
def power(t: Tracer, node: OnnxNode, x: Value, exponent: Value) -> Value:
    if not (is_float(x.dtype) or is_float(exponent.dtype)):
        return t.apply("whole_power", x, exponent)
    is_number = exponent.data is not None and exponent.spec.size == 1 and exponent.rank <= x.rank
    number = known(exponent).item() if is_number else None
    # Small exponents avoid `pow`, whose last bits may be wrong: a floor of 4 ** 3 could then give 63.
    if number in (1, 2, 3):
        return functools.reduce(functools.partial(t.apply, "multiply"), [x] * int(number))
    if number == 0.5:
        return t.cast(t.apply("sqrt", x if is_float(x.dtype) else t.cast(x, float_for(x.dtype))), x.dtype)
    if not is_float(x.dtype) and number is not None and float(number).is_integer() and abs(number) < 2**31:
        return t.apply("whole_power", x, constant(int(number)))
    if not is_float(x.dtype):
        return t.cast(t.apply("nudge", t.apply("power", t.cast(x, FLOAT64), t.cast(exponent, FLOAT64))), x.dtype)
    return t.apply("power", x, t.cast(exponent, x.dtype if is_float(exponent.dtype) else FLOAT32))


@operator("Sum", "Mean", "Min", "Max")
def variadic(t: Tracer, node: OnnxNode, *operands: Value) -> Value:
    name = {"Min": "minimum", "Max": "maximum"}.get(node.kind, "add")
    total = functools.reduce(functools.partial(t.apply, name), operands)
    return t.apply("divide", total, len(operands)) if node.kind == "Mean" else total


@operator("Relu")
def relu(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return clip(t, node, x, constant(0, x.dtype))


@operator("Clip")
def clip(t: Tracer, node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if is_float(x.dtype):
        return t.apply("clamp", x, low or node.get("min", -math.inf), high or node.get("max", math.inf))
    held = np.iinfo(x.dtype)
    return t.apply("minimum", t.apply("maximum", x, low or held.min), high or held.max)


@operator("Gelu")
def gelu(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("tanh_gelu" if node.get("approximate") == "tanh" else "gelu", x)


@operator("Selu")
def selu(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("multiply", t.apply("elu", x, node.get("alpha", 1.6732632)), node.get("gamma", 1.050701))


@operator("Swish")
def swish(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("multiply", x, t.apply("sigmoid", t.apply("multiply", x, node.get("alpha", 1.0))))


@operator("Mish")
def mish(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("multiply", x, t.apply("tanh", t.apply("softplus", x)))


@operator("Softsign")
def softsign(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.apply("divide", x, t.apply("add", t.apply("abs", x), 1))


@operator("Dropout", static=(1, 2))
def dropout(t: Tracer, node: OnnxNode, x: Value, ratio: Value | None = None, mode: Value | None = None) -> list[Value]:
    if is_training(ratio, mode):
        raise InputError(TRAINING_DROPOUT)
    return [x, t.expand(constant(True, BOOL if node.opset >= 10 else x.dtype), x.shape)]


def is_training(ratio: Value | None = None, mode: Value | None = None) -> bool:
    return bool(mode and known(mode).item() and (ratio is None or known(ratio).item()))
