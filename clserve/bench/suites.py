"""The layers that are timed. Their weights are random, and created only when the layer is run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np

from clserve import ops
from clserve.ops.pad import Mode

_QUICK_LAYERS = 3


class LayerCase(NamedTuple):
    name: str
    image: tuple[int, int, int]  # channels, height and width of the input
    make_op: Callable[[], ops.Op]
    memory_bound: bool = False  # timed in both layouts, and on a GPU against a copy


def select_layers(suite: str, match: str = "", quick: bool = False) -> list[LayerCase]:
    distinct = {layer.name: layer for layer in SUITES[suite]()}
    layers = [layer for name, layer in distinct.items() if match.casefold() in name.casefold()]
    if quick and len(layers) > _QUICK_LAYERS:
        return [layers[(2 * part + 1) * len(layers) // (2 * _QUICK_LAYERS)] for part in range(_QUICK_LAYERS)]
    return layers


def _resnet50() -> Iterator[LayerCase]:
    yield _conv_bn(224, 3, 64, kernel=7, stride=2)
    size, channels = 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield _conv_bn(size, channels, width, kernel=1)
        yield _conv_bn(size, width, width, kernel=3, stride=stride)
        yield _conv_bn(size, channels, 4 * width, kernel=1, stride=stride)
        size, channels = size // stride, 4 * width
        yield _conv_bn(size, width, channels, kernel=1)
        yield _conv_bn(size, channels, width, kernel=1)
        yield _conv_bn(size, width, width, kernel=3)


def _mobilenet_v2() -> Iterator[LayerCase]:
    stages = (32, 1), (96, 2), (144, 1), (144, 2), (192, 1), (192, 2), (384, 1), (576, 1), (576, 2), (960, 1)
    size = 112
    for channels, stride in stages:
        yield _conv_bn(size, channels, channels, kernel=3, stride=stride, groups=channels, activation="relu6")
        size //= stride


def _deconvolutions() -> Iterator[LayerCase]:
    for size, channels in ((14, 1024), (28, 512), (56, 128)):
        yield _deconv("U-Net", size, channels, channels // 2, kernel=2)
    for size, channels in ((4, 512), (8, 256), (16, 128)):
        yield _deconv("DCGAN", size, channels, channels // 2, kernel=4, padding=1, activation="relu")
    yield _deconv("DCGAN", 32, 64, 3, kernel=4, padding=1, activation="tanh")
    yield _deconv("LinkNet", 56, 64, 32, kernel=3, padding=1, output_padding=1, activation="relu")
    yield _deconv("FCN", 32, 21, 21, kernel=4, padding=1)
    yield _deconv("FCN", 16, 21, 21, kernel=16, stride=8, padding=4)


def _pads() -> Iterator[LayerCase]:
    for mode in get_args(Mode):
        yield _memory_bound(f"{mode} 1", 112, 64, partial(ops.Pad, pads=1, mode=mode))
    yield _memory_bound("reflect 3", 224, 3, partial(ops.Pad, pads=3, mode="reflect"))


def _pools() -> Iterator[LayerCase]:
    yield _memory_bound("max 3x3/2", 112, 64, partial(ops.MaxPool, kernel_size=3, stride=2, padding=1))
    yield _memory_bound("max 2x2/2", 112, 64, partial(ops.MaxPool, kernel_size=2))
    yield _memory_bound("average 2x2/2", 56, 128, partial(ops.AvgPool, kernel_size=2))
    yield _memory_bound("average 3x3/1", 35, 256, partial(ops.AvgPool, kernel_size=3, stride=1, padding=1))
    yield _memory_bound("L2 3x3/2", 56, 128, partial(ops.L2Pool, kernel_size=3, stride=2, padding=1))
    yield _memory_bound("global average", 7, 2048, ops.GlobalAvgPool)
    yield _memory_bound("global max", 56, 128, ops.GlobalMaxPool)
    yield _memory_bound("global L2", 14, 1024, ops.GlobalL2Pool)


SUITES = {"conv": _resnet50, "deconv": _deconvolutions, "depthwise": _mobilenet_v2, "pad": _pads, "pool": _pools}


def _conv_bn(
    size: int, channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1, activation: Any = "relu"
) -> LayerCase:
    def make_op() -> ops.Op:
        rng = np.random.default_rng(0)
        weight = rng.standard_normal((filters, channels // groups, kernel, kernel), np.float32)
        gamma, var = rng.uniform(0.5, 1.5, (2, filters))
        beta, mean = rng.normal(0, 0.1, (2, filters))
        batch_norm = {"gamma": gamma, "beta": beta, "mean": mean, "var": var}
        geometry: dict[str, Any] = {"stride": stride, "padding": kernel // 2, "groups": groups}
        return ops.ConvBN(weight=weight * weight[0].size ** -0.5, activation=activation, **batch_norm, **geometry)

    return LayerCase(f"{kernel}x{kernel}/{stride} {channels}->{filters} at {size}", (channels, size, size), make_op)


def _deconv(model: str, size: int, channels: int, filters: int, kernel: int, stride: int = 2, **rest: Any) -> LayerCase:
    def make_op() -> ops.Op:
        rng = np.random.default_rng(0)
        weight = rng.standard_normal((channels, filters, kernel, kernel), np.float32)
        unit_variance = channels**-0.5 * stride / kernel
        bias = rng.normal(0, 0.1, filters)
        return ops.Deconv(weight=weight * unit_variance, bias=bias, stride=(stride, stride), **rest)

    name = f"{model} {kernel}x{kernel}/{stride} {channels}->{filters} at {size}"
    return LayerCase(name, (channels, size, size), make_op)


def _memory_bound(name: str, size: int, channels: int, make_op: Callable[[], ops.Op]) -> LayerCase:
    return LayerCase(f"{name}, {channels} at {size}", (channels, size, size), make_op, memory_bound=True)
