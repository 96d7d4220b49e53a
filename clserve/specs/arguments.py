"""Converts a spec's field values into an op's constructor arguments."""

from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from clserve.errors import SpecError
from clserve.ops import Quantization
from clserve.ops.frozen import Frozen
from clserve.specs.problems import Entries, at, brief, suggestion
from clserve.specs.schema import ARRAY_FIELDS, INLINE_DTYPES, NESTED_MODELS, NON_FINITE, UNBOUNDED_FIELDS
from clserve.specs.tensors import TensorFiles

FrozenT = TypeVar("FrozenT", bound=Frozen)


def validated(model: type[FrozenT], arguments: dict[str, Any]) -> FrozenT:
    try:
        return model(**arguments)
    except ValidationError as error:
        problems: list[str] = []
        for detail in error.errors():
            if problems and detail["type"] == "too_short":  # caused by an invalid item that is already reported
                continue
            field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
            problem = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "missing":
                problem = "missing"
            elif detail["type"] != "value_error":
                problem = f"{problem[0].lower()}{problem[1:]}, got {brief(detail['input'])}"
            problems.append(f"{field[1:]}: {problem}" if field else problem)
        raise SpecError("; ".join(problems[:3])) from None


class ArgumentReader:
    def __init__(self, files: TensorFiles, default_file: str | None) -> None:
        self._files = files
        self._default_file = default_file

    def read(self, model: type[Frozen], entries: Entries) -> dict[str, Any]:
        arguments = {}
        for field, value in entries.items():
            if field in model.model_fields:
                with at(field):
                    arguments[field] = self._pair(value) if model is Quantization else self._field(field, value)
        return arguments

    def _field(self, field: str, value: object) -> object:
        if field in ARRAY_FIELDS:
            return self._array(value)
        if field in UNBOUNDED_FIELDS:
            return _complex(value) if isinstance(value, Entries) else _real(value)
        if field in NESTED_MODELS and isinstance(value, Entries):
            value.check_keys(NESTED_MODELS[field].model_fields)
            return validated(NESTED_MODELS[field], self.read(NESTED_MODELS[field], value))
        if field == "activation" and isinstance(value, str):
            return validated(NESTED_MODELS[field], {"kind": value})
        return value

    def _pair(self, value: object) -> object:
        if not isinstance(value, list) or len(value) != 2:
            raise SpecError(f"expected [scale, zero_point], got {brief(value)}")
        # Checkpoints keep a single scale as a tensor of one value.
        items = map(self._array, value)
        return [item.item() if isinstance(item, np.ndarray) and item.size == 1 else item for item in items]

    def _array(self, value: object) -> object:
        if isinstance(value, str):
            return self._tensor(self._default_file, value)
        if not isinstance(value, Entries):
            return _numbers(value)
        if "values" in value or "dtype" in value:
            value.check_keys(("dtype", "values"), required=("dtype", "values"))
            return _integers(value["values"], value["dtype"])
        value.check_keys(("file", "tensor"), required=("file", "tensor"))
        if not (isinstance(value["file"], str) and isinstance(value["tensor"], str)):
            raise SpecError(f"`file` and `tensor` must be text, got {brief(value)}")
        return self._tensor(value["file"], value["tensor"])

    def _tensor(self, file: str | None, name: str) -> np.ndarray:
        if file is None:
            raise SpecError(f"{name!r} names a tensor, but no file. Add `weights: FILE` at the top of the spec")
        return self._files.read(file, name)


def _real(value: object) -> object:
    return float(value) if isinstance(value, str) and value in NON_FINITE else value


def _complex(parts: Entries) -> complex:
    parts.check_keys(("real", "imag"), required=("real", "imag"))
    try:
        return complex(_real(parts["real"]), _real(parts["imag"]))  # type: ignore[call-overload,no-any-return]
    except (TypeError, OverflowError):
        raise SpecError(f"`real` and `imag` must be numbers, got {brief(parts)}") from None


def _numbers(value: object) -> object:
    """Checks an inline array, since NumPy would take `true` for 1."""
    pending = [] if value is None else [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, bool) or not isinstance(item, int | float):
            raise SpecError(f"expected numbers or a tensor's name, got {brief(item)}")
    return value


def _integers(values: object, dtype: object) -> np.ndarray:
    if not isinstance(dtype, str) or dtype not in INLINE_DTYPES:
        raise SpecError(f"unknown dtype {brief(dtype)}. {suggestion(str(dtype), INLINE_DTYPES)}")
    limits, elements = np.iinfo(dtype), np.array(_numbers(values), object)
    if not all(isinstance(element, int) and limits.min <= element <= limits.max for element in elements.ravel()):
        raise SpecError(f"`values` must be an array of whole numbers from {limits.min} to {limits.max}")
    return elements.astype(dtype)
