"""Layers joined end to end."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, InstanceOf, PrivateAttr, SerializeAsAny, field_validator, model_validator

from clserve.errors import InputError
from clserve.ops.base import Op
from clserve.ops.batches import Batch, Specs
from clserve.ops.limits import MAX_LAYERS, MAX_NESTING, MAX_RANK
from clserve.ops.pad import Pad

if TYPE_CHECKING:
    from clserve.images.encoded import EncodedImages


class Sequential(Op):
    """Runs its members in order. Tensors stay on the device from the first to the last."""

    layers: Annotated[tuple[SerializeAsAny[InstanceOf[Op]], ...], Field(min_length=1)]

    _depth: int = PrivateAttr(default=1)
    _length: int = PrivateAttr(default=0)

    def __init__(self, *members: Op, **arguments: Any) -> None:
        super().__init__(**({"layers": members} if members else {}), **arguments)

    @field_validator("layers", mode="before")
    @classmethod
    def _refuse_lists(cls, layers: object) -> object:
        if isinstance(layers, tuple) and any(isinstance(layer, list | tuple) for layer in layers):
            raise ValueError("got a list of layers. Unpack it: Sequential(*layers)")
        return layers

    @model_validator(mode="after")
    def _check(self) -> Self:
        nested = [layer for layer in self.layers if isinstance(layer, Sequential)]
        self._depth = 1 + max((layer._depth for layer in nested), default=0)
        self._length = len(self.layers) + sum(layer._length - 1 for layer in nested)
        if self._depth > MAX_NESTING:
            raise ValueError(f"Sequentials are nested {self._depth} deep; the limit is {MAX_NESTING}")
        if self._length > MAX_LAYERS:
            raise ValueError(f"it has {self._length} layers; the limit is {MAX_LAYERS}")
        for index, layer in enumerate(self.layers[:-1]):
            if layer._returns_dict:
                raise ValueError(f"layer {index} ({layer.label}) has several outputs, so it must come last")
        for index, layer in enumerate(self.layers[1:], 1):
            if layer._takes_dict:
                raise ValueError(f"layer {index} ({layer.label}) has several inputs, so it must come first")
            if layer._takes_files:
                raise ValueError(f"layer {index} ({layer.label}) takes encoded images, so it must come first")
        return self

    def _leaves(self) -> Iterator[Op]:
        for layer in self.layers:
            yield from layer._leaves()

    def _keeps_rows_apart(self, rank: int) -> bool:
        ranks = {rank}
        for layer in self._leaves():
            if not all(map(layer._keeps_rows_apart, ranks)):
                return False
            ranks = ranks if layer._keeps_rank else set(range(1, MAX_RANK + 1))
        return True

    @property
    def _inputs(self) -> Mapping[str, bool]:
        return self.layers[0]._inputs

    @property
    def _takes_dict(self) -> bool:
        return self.layers[0]._takes_dict

    @property
    def _takes_files(self) -> bool:
        return self.layers[0]._takes_files

    def _read(self, files: Sequence[bytes], defers: bool) -> "EncodedImages":
        return self.layers[0]._read(files, defers)

    @property
    def _takes_doubles(self) -> bool:
        # A Pad passes them on as they are.
        return next((layer._takes_doubles for layer in self._leaves() if not isinstance(layer, Pad)), False)

    @property
    def _returns_dict(self) -> bool:
        return self.layers[-1]._returns_dict

    def _infer(self, x: Any) -> Specs:
        for index, layer in enumerate(self.layers):
            try:
                x = y = layer._infer(x)
            except InputError as error:
                raise InputError(f"at layer {index} ({layer.label}), {error}") from None
        return y

    def _reference(self, x: Any) -> Batch:
        for layer in self.layers:
            x = y = layer._reference(x)
        return y
