"""Casts. Formats that NumPy lacks, such as bfloat16 and float8, lie on the device as their codes."""

import ml_dtypes
import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.dtypes import dtype_of, is_wide_integer
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.tracer import Tracer
from clserve.ops.spec import FLOAT16, FLOAT32, FLOAT64, is_float, is_plain

INT32 = np.dtype(np.int32)
_POWERS_OF_TWO = "float8_e8m0fnu"


def _refuse(node: OnnxNode) -> str | None:
    dtype = dtype_of(node.get("to"))
    if dtype is None or dtype.name == _POWERS_OF_TWO:
        return f"a cast to {dtype or 'text or complex numbers'} is not supported"
    return None


@operator("Cast", refuse=_refuse, moves_only=True)
def cast(t: Tracer, node: OnnxNode, x: Value) -> Value:
    dtype = dtype_of(node.get("to"))
    assert dtype is not None
    return cast_to(
        t,
        x,
        dtype if x.dtype == FLOAT64 or is_wide_integer(x.dtype) else node.computed(dtype),
        node.get("saturate", True),
    )


@operator("CastLike", moves_only=True)
def cast_like(t: Tracer, node: OnnxNode, x: Value, like: Value) -> Value:
    if like.dtype.name == _POWERS_OF_TWO:
        raise InputError(f"a cast to {like.dtype} is not supported")
    if x.data is not None:
        with np.errstate(all="ignore"):
            return constant(x.data.astype(like.dtype if like.data is None else like.data.dtype), like.dtype)
    return cast_to(t, x, like.dtype, node.get("saturate", True))


def cast_to(t: Tracer, x: Value, dtype: np.dtype, saturate: bool = True) -> Value:
    if x.dtype == dtype:
        return x
    if not is_plain(x.dtype):
        x = t.gather(constant(_values_by_code(x.dtype)), t.apply("cast", x, dtype=INT32), 0)
    if dtype == FLOAT16:
        return t.apply("round_to_half", t.cast(x, FLOAT32), dtype=FLOAT16)
    if is_plain(dtype):
        return t.cast(x, dtype)
    if "int" in dtype.name:
        held, whole = ml_dtypes.iinfo(dtype), t.cast(x, INT32)
        if is_float(x.dtype):  # out of range is undefined, and zero in the standard's own tests
            nearest = t.apply("minimum", t.apply("maximum", whole, held.min), held.max)
            whole = t.apply("multiply", whole, t.apply("equal", whole, nearest))
        return t.apply("bitwise_and", whole, 2**held.bits - 1, dtype=dtype)
    return _to_small_float(t, t.cast(x, FLOAT32), dtype, saturate and dtype.itemsize == 1)


def _values_by_code(dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)


def _to_small_float(t: Tracer, x: Value, dtype: np.dtype, saturate: bool) -> Value:
    info = ml_dtypes.finfo(dtype)
    beyond = float(info.max) if saturate else np.inf
    with np.errstate(invalid="ignore"):
        special = np.array([info.max, -0.0, np.nan, beyond, -beyond], np.float32).astype(dtype)
    numbers = info.nmant, info.minexp, 2 ** (info.bits - 1), *special.view(f"u{dtype.itemsize}").tolist()
    return t.apply("small_float", x, *numbers, dtype=dtype)
