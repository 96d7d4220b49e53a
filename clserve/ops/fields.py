"""The types of ops' arguments. Each accepts the forms that users write, and stores one canonical form."""

import numbers
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator

from clserve.ops.limits import MAX_WINDOW

Pair = tuple[int, int]


def to_numpy(value: Any) -> np.ndarray:
    """An array, nested list or CPU tensor as a numeric array, without a copy where none is needed."""
    given = type(value).__name__
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which may track gradients
            value = value.detach()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"expected an array of numbers, got a {given} that is not one ({error})") from error
    if array.dtype.kind not in "biufc" and array.dtype.type.__module__ != "ml_dtypes":
        raise ValueError(f"expected an array of numbers, got {given} with dtype {array.dtype}")
    return array


def read_only(array: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """A copy that nobody can make writable again, since its memory is a `bytes`."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, bytes) and array.dtype == dtype and array.flags.c_contiguous and array.nbytes == len(owner):
        return array.view()
    return np.frombuffer(array.astype(dtype, copy=False).tobytes(), dtype).reshape(array.shape)


def real_array(value: object) -> np.ndarray:
    """Finite reals: float32 where that holds them exactly, so that equal values give equal ops."""
    array = to_numpy(value)
    if array.dtype.kind == "c":
        raise ValueError("expected real numbers, got complex ones")
    with np.errstate(over="ignore"):
        single = array.astype(np.float32, copy=False)
    if not np.isfinite(single).all():
        raise ValueError("contains NaN, infinity or a value past float32's range")
    return read_only(array, np.float32 if single is array or (single == array).all() else np.float64)


def plain(value: object) -> object:
    """NumPy scalars, arrays and tensors as Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _pair(value: object) -> Sequence[Any]:
    value = plain(value)
    if is_whole(value):
        return value, value
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"expected an int or (height, width), got {value!r:.80}")
    return value


def _padding(value: object) -> object:
    value = plain(value)
    if isinstance(value, str) and value in ("same", "valid"):
        return "same" if value == "same" else ((0, 0), (0, 0))
    try:
        (top, bottom), (left, right) = (_pair(axis) for axis in _pair(value))
    except ValueError:
        forms = "an int, (height, width), ((top, bottom), (left, right)), 'valid' or 'same'"
        raise ValueError(f"expected {forms}, got {value!r:.80}") from None
    if not all(is_whole(side) and 0 <= side <= MAX_WINDOW for side in (top, bottom, left, right)):
        raise ValueError(f"expected whole numbers from 0 to {MAX_WINDOW}, got {value!r:.80}")
    return (int(top), int(bottom)), (int(left), int(right))


def _image_size(value: object) -> int | tuple[int, int]:
    sides: Any = (
        re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", value.strip()) if isinstance(value, str) else plain(value)
    )
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if not (1 <= len(sides) <= 2 and all(str(side).isdecimal() and int(side) > 0 for side in sides)):
        raise ValueError(f"expected a number of pixels, or HEIGHTxWIDTH such as 480x640, got {value!r:.80}")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _listed(value: object) -> object:
    value = plain(value)
    return value if isinstance(value, list | tuple) else (value,)


Whole = Annotated[int, Field(strict=True), BeforeValidator(plain)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(plain)]
Positive = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0), BeforeValidator(plain)]
Flag = Annotated[bool, Field(strict=True), BeforeValidator(plain)]
OneOrMore = BeforeValidator(_listed)

_Step = Annotated[int, Field(strict=True, ge=1, le=MAX_WINDOW), BeforeValidator(plain)]
_Count = Annotated[int, Field(strict=True, ge=0, le=MAX_WINDOW), BeforeValidator(plain)]
StepPair = Annotated[tuple[_Step, _Step], BeforeValidator(_pair)]
CountPair = Annotated[tuple[_Count, _Count], BeforeValidator(_pair)]
Padding = Annotated[tuple[Pair, Pair] | Literal["same"], PlainValidator(_padding)]
ImageSize = Annotated[int | Pair, BeforeValidator(_image_size)]
RealArray = Annotated[np.ndarray, PlainValidator(real_array)]
