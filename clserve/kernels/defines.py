"""The macros that specialise a kernel. Only names of types and functions reach the source, never users' text."""

from collections.abc import Sequence

import numpy as np

from clserve.graph.expression import OPERAND, Expression
from clserve.ops.spec import FLOAT16, FLOAT64, is_narrow_float, is_plain

Defines = dict[str, int | str]

# A half is stored as its bits, which needs no extension.
_C_TYPES = {"b1": "uchar", "u1": "uchar", "u2": "ushort", "u4": "uint", "u8": "ulong", "f2": "ushort"}
_C_TYPES |= {"i1": "char", "i2": "short", "i4": "int", "i8": "long", "f4": "float", "f8": "double"}
_STRIDED = 2
# The functions that functions.cl defines again for doubles.
_DOUBLE_FORMS = {"clamp", "exp", "tanh", "erf", "sigmoid", "gelu", "tanh_gelu", "hardswish", "hard_sigmoid", "elu"}
_DOUBLE_FORMS |= {"softplus", "divide_or_zero", "finite_or_zero", "nudge"}


def c_type(dtype: np.dtype) -> str:
    """Formats that NumPy lacks are stored as their codes."""
    return _C_TYPES[f"{dtype.kind if is_plain(dtype) else 'u'}{dtype.itemsize}"]


def value_type(dtype: np.dtype) -> str:
    return "float" if is_narrow_float(dtype) else c_type(dtype)


def storage(source: np.dtype, result: np.dtype, width: int, value: str = "float") -> Defines:
    """For include/storage.cl."""
    types: Defines = {"IN_TYPE": c_type(source), "OUT_TYPE": c_type(result), "VALUE": value}
    return types | {"IN_IS_HALF": source == FLOAT16, "OUT_IS_HALF": result == FLOAT16, "WIDTH": width}


def operand_entry(index: int, stored: np.dtype, value: str, step: int, rank: int) -> str:
    """One entry of OPERANDS(X), for include/operands.cl."""
    widening = "FROM_HALF" if stored == FLOAT16 else "FROM_PLAIN"
    return f"X({index}, {c_type(stored)}, {widening}, {value}, {step if step in (0, 1) else _STRIDED}, {rank})"


def expression_defines(expression: Expression, operands: Sequence[str]) -> dict[str, int | str]:
    """STEPS and RESULT. `operands` is the source text that reads each one."""
    statements = []
    for index, (function, arguments, dtype) in enumerate(expression):
        names, kind = ", ".join(f"v{argument}" for argument in arguments), value_type(dtype)
        if function == OPERAND:
            text = operands[arguments[0]]
        elif function == "divide" and dtype != FLOAT64 and _is_only_approximated(expression, index):
            text = f"op_fast_divide({names})"
        elif function == "cast":
            text = f"CONVERT({kind}, {names})"
        else:
            text = f"{'double' if dtype == FLOAT64 and function in _DOUBLE_FORMS else 'op'}_{function}({names})"
        statements.append(f"const VECTOR({kind}) v{index} = {text};")
    return {"STEPS": " ".join(statements), "RESULT": f"v{len(expression) - 1}"}


def _is_only_approximated(expression: Expression, index: int) -> bool:
    """As in an exported GELU, whose correctly rounded division would cost ConvNeXt 7% on a GPU."""
    readers = {step.function for step in expression if step.function != OPERAND and index in step.arguments}
    return bool(readers) and readers <= {"erf", "sigmoid", "tanh"}
