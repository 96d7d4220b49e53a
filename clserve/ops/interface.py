"""What the other packages may ask of an op. These are functions so that they are not part of an op's public API."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from clserve.ops.base import Op
from clserve.ops.batches import Batch, Given, Specs, as_files
from clserve.ops.conv_bn import ConvBN
from clserve.ops.convolution import Convolution
from clserve.ops.fields import Pair
from clserve.ops.pad import Pad
from clserve.ops.pooling import Pooling, Reduction, WindowPooling
from clserve.ops.quantization import Quantization
from clserve.ops.window import Axes

if TYPE_CHECKING:
    from clserve.images.encoded import EncodedImages


def infer(op: Op, given: Given) -> Specs:
    """The results' shapes and dtypes. Raises `InputError` if the op cannot take `given`."""
    return op._infer(given)


def reference_of(op: Op, batch: Batch) -> Batch:
    """`op.reference` for an NCHW batch that has been checked."""
    return op._reference(batch)


def layers_of(op: Op) -> list[Op]:
    """The op itself, or the layers of a Sequential with nested ones flattened."""
    return list(op._leaves())


def named_inputs(op: Op) -> Mapping[str, bool]:
    """A model's inputs by name, and whether each is a parameter: a weight or a shape, not data."""
    return op._inputs


def takes_dict(op: Op) -> bool:
    return op._takes_dict


def takes_files(op: Op) -> bool:
    """Whether its batch is a list of encoded images."""
    return op._takes_files


def read_files(op: Op, batch: object, defers: bool) -> "EncodedImages":
    """Decodes such a batch, or if it `defers`, only the images that no device can."""
    return op._read(as_files(op, batch), defers)


def returns_dict(op: Op) -> bool:
    return op._returns_dict


def takes_doubles(op: Op) -> bool:
    """Whether float64 input must reach the device as it is, since an integer result depends on it."""
    return op._takes_doubles


def nbytes_of(op: Op) -> int:
    return op._nbytes


def pad_pairs(op: Pad, rank: int) -> tuple[Pair, ...]:
    return op._pairs(rank)


def fill_value(op: Pad, dtype: np.dtype) -> np.ndarray:
    return op._fill(dtype)


def window_axes(op: Convolution | WindowPooling, sizes: Pair) -> Axes:
    return op._axes(sizes)


def reduction_of(op: Pooling) -> Reduction:
    return op._reduction


def quantization_of(op: Convolution) -> Quantization | None:
    return op._quantization


def scale_and_bias(op: Convolution, fold_batch_norm: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """For each output channel, in float64."""
    if isinstance(op, ConvBN) and fold_batch_norm:
        return op._as_affine()
    return np.ones(op._out_channels), op._offsets()
