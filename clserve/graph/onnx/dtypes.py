"""ONNX's element types as NumPy's."""

import numpy as np
from onnx import TensorProto, helper

from clserve.ops.spec import FLOAT32, FLOAT64

_NOT_NUMBERS = TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128


def dtype_of(element_type: int) -> np.dtype | None:
    if element_type in _NOT_NUMBERS or element_type not in helper.get_all_tensor_dtypes():
        return None
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def is_wide_integer(dtype: np.dtype) -> bool:
    """Whether it has values that float32 cannot hold."""
    return dtype.kind in "iu" and dtype.itemsize >= 4


def float_for(integers: np.dtype) -> np.dtype:
    return FLOAT64 if is_wide_integer(integers) else FLOAT32
