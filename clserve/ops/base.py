"""The base class of all ops."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from clserve.errors import InputError
from clserve.ops.batches import Batch, Specs, as_batch, as_files, check_batch
from clserve.ops.frozen import Frozen
from clserve.ops.spec import Layout, as_nchw, from_nchw, from_nhwc

if TYPE_CHECKING:
    from clserve.images.encoded import EncodedImages


class Op(Frozen):
    """A layer or a whole network: its arguments and its meaning, but not how a device runs it."""

    name: Annotated[str, Field(min_length=1, strict=True)] | None = None

    @property
    def label(self) -> str:
        """What metrics and errors call this op."""
        return self.name or type(self).__name__

    @property
    def rows_independent(self) -> bool:
        """Whether a batch of images may be split or merged along its first axis."""
        return self._keeps_rows_apart(4)

    def reference(self, batch: object, layout: Layout = "NCHW") -> Batch:
        """The result by definition, from NumPy in float64. It is slow, and exists to check kernels."""

        def as_image(array: np.ndarray) -> np.ndarray:
            return as_nchw(array.astype(array.dtype.newbyteorder("=")), layout)

        if self._takes_files:
            batch = from_nhwc(self._read(as_files(self, batch), defers=False).to_array(), layout)
        arrays = as_batch(self, batch)
        check_batch(self, arrays, layout)
        if isinstance(arrays, dict):
            result = self._reference({name: x if self._inputs[name] else as_image(x) for name, x in arrays.items()})
        else:
            result = self._reference(as_image(arrays))
        if isinstance(result, dict):
            return {name: from_nchw(value, layout) for name, value in result.items()}
        return from_nchw(result, layout)

    def _leaves(self) -> Iterator["Op"]:
        yield self

    def _keeps_rows_apart(self, rank: int) -> bool:
        return True

    @property
    def _keeps_rank(self) -> bool:
        return True

    @property
    def _inputs(self) -> Mapping[str, bool]:
        """A model's inputs by name, and whether each is a parameter: a weight or a shape, not data."""
        return {}

    @property
    def _takes_dict(self) -> bool:
        return False

    @property
    def _takes_files(self) -> bool:
        """Whether its batch is a list of encoded images."""
        return False

    def _read(self, files: Sequence[bytes], defers: bool) -> "EncodedImages":
        """Decodes them, or if it `defers`, only those that no device can."""
        raise NotImplementedError

    @property
    def _takes_doubles(self) -> bool:
        """Whether float64 input must reach the device as it is, since an integer result depends on it."""
        return False

    @property
    def _returns_dict(self) -> bool:
        return False

    @abstractmethod
    def _infer(self, x: Any) -> Specs:
        """The result's shape and dtype for a `Given`. Raises `InputError` if that does not fit."""

    @abstractmethod
    def _reference(self, x: Any) -> Batch:
        """The result for an NCHW batch that `_infer` accepts."""


def require_op(op: object) -> Op:
    if isinstance(op, Op):
        return op
    if isinstance(op, type) and issubclass(op, Op):
        raise InputError(f"expected an op, got the class {op.__name__}. Call it: {op.__name__}(...)")
    raise InputError(f"expected an op from clserve.ops as the first argument, got {type(op).__name__}")
