"""The layers. Each is a frozen, validated description that a `Session` or a `Pool` runs."""

from clserve.ops.activation import Activation
from clserve.ops.base import Op
from clserve.ops.conv import Conv
from clserve.ops.conv_bn import ConvBN
from clserve.ops.decode_image import DecodeImage
from clserve.ops.deconv import Deconv
from clserve.ops.normalize import Normalize
from clserve.ops.pad import Pad
from clserve.ops.pooling import AvgPool, GlobalAvgPool, GlobalL2Pool, GlobalMaxPool, L2Pool, MaxPool
from clserve.ops.quantization import Quantization
from clserve.ops.sequential import Sequential

__all__ = [
    "Activation",
    "AvgPool",
    "Conv",
    "ConvBN",
    "DecodeImage",
    "Deconv",
    "GlobalAvgPool",
    "GlobalL2Pool",
    "GlobalMaxPool",
    "L2Pool",
    "MaxPool",
    "Normalize",
    "Op",
    "Pad",
    "Quantization",
    "Sequential",
]
