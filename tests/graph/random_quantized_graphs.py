"""Seeded random QDQ graphs. Every scale is a power of two, so that float32 is exact and no step can round two ways."""

import math

import numpy as np

from tests.support.graphs import GraphBuilder


class RandomQuantizedGraph:
    def __init__(self, seed, rows="batch"):
        self.g, self.random = GraphBuilder(opset=21), np.random.default_rng(seed)
        shape = (self.pick(1, 3, 4, 8, 18), *self.pick((9,), (6, 7), (6, 7), (8, 8), (3, 4, 5)))
        self.x = (self.random.integers(-300, 300, (3, *shape)) / 128).astype(np.float32)
        self.usual, self.outputs = self.parameters(), []
        self.tensors = [(self.rounded(self.g.input(rows, *shape)), shape)]
        steps = self.conv, self.conv, self.deconv, self.dense, self.join, self.gate, self.move, self.move, self.activate
        for _ in range(self.random.integers(2, 6)):
            y, shape = self.pick(*steps)(*self.pick(self.tensors[-1], self.tensors[-1], self.pick(*self.tensors)))
            self.tensors.append((self.rounded(y), shape))
        read = {name for node in self.g.model().graph.node for name in node.input}
        self.model = self.g.model(*self.outputs, *(y for y, _ in self.tensors if y not in read))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def codes(self, dtype, *shape):
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def parameters(self):
        dtype = self.pick(np.uint8, np.int8)
        middle = dtype(128 * (dtype == np.uint8))
        return 2.0 ** self.pick(-4, -5, -6), self.pick(middle, middle, self.codes(dtype), dtype(np.iinfo(dtype).min))

    def rounded(self, x):
        parameters = self.pick(self.usual, self.parameters())
        codes = self.g.QuantizeLinear(x, *parameters)
        self.outputs += self.pick(*[[]] * 8, [codes], [self.g.QuantizeLinear(x, *parameters)])
        return self.g.DequantizeLinear(codes, *parameters)

    def weight(self, shape, axis):
        dtype, axis = self.pick(np.int8, np.uint8), self.pick(axis, axis, axis - len(shape), None, None, 1 - axis)
        count = () if axis is None else (shape[axis],)
        scale = 2.0 ** (self.random.integers(-8, -6, count) - math.prod(shape).bit_length() // 4)
        zero = self.pick(np.full(count, 128 * (dtype == np.uint8), dtype), self.codes(dtype, *count))
        of_floats = self.g.QuantizeLinear(self.g.normal(*shape), scale, zero, axis=axis or 0)
        codes = self.pick(of_floats, *[self.codes(dtype, *shape)] * 3)
        return self.g.DequantizeLinear(codes, scale, zero, axis=axis or 0)

    def bias(self, count):
        return self.g.DequantizeLinear(self.codes(np.int8, count).astype(np.int32), 2.0**-8)

    def grouping(self, channels):
        groups = self.pick(1, 1, channels, math.gcd(channels, 2))
        return groups, groups * self.pick(1, 2, 5, 16 if groups < 3 else 1)

    def conv(self, x, shape, outputs=None):
        (channels, *sizes), (groups, count) = shape, (1, outputs) if outputs else self.grouping(shape[0])
        size, stride, dilation = self.pick(1, 3), 1 if outputs else self.pick(1, 2), self.pick(1, 1, 2)
        weight = self.weight((count, channels // groups, *[size] * len(sizes)), 0)
        window = {"strides": [stride], "dilations": [dilation], "pads": [size // 2 * dilation] * 2}
        window = {name: each * len(sizes) for name, each in window.items()}
        y = self.g.Conv(x, weight, *self.pick([], [self.bias(count)]), group=groups, **window)
        return y, (count, *(-(-each // stride) for each in sizes))

    def deconv(self, x, shape):
        (channels, *sizes), (groups, count) = shape, self.grouping(shape[0])
        size, stride = self.pick(1, 2, 3), self.pick(1, 2)
        weight = self.weight((channels, count // groups, *[size] * len(sizes)), 1)
        y = self.g.ConvTranspose(x, weight, self.bias(count), group=groups, strides=[stride] * len(sizes))
        return y, (count, *((each - 1) * stride + size for each in sizes))

    def dense(self, x, shape):
        count, transposed = self.pick(1, 5, 16), self.pick(0, 1)
        if self.pick(True, False):
            return self.g.MatMul(x, self.weight((shape[-1], count), 1)), (*shape[:-1], count)
        x, weight = (
            self.g.Reshape(x, [-1, shape[-1]]),
            self.weight((shape[-1], count)[:: 1 - 2 * transposed], 1 - transposed),
        )
        x, first = self.pick((x, 0), (x, 0), (self.g.Transpose(x), 1))
        factors = {"alpha": self.pick(1.0, 0.5, -2.0), "beta": self.pick(1.0, 0.0, 4.0)}
        y = self.g.Gemm(x, weight, self.bias(self.pick(1, count)), transA=first, transB=transposed, **factors)
        return self.g.Reshape(y, [-1, *shape[:-1], count]), (*shape[:-1], count)

    def join(self, x, shape):
        a, b = self.rounded(self.conv(x, shape, shape[0])[0]), self.rounded(self.conv(x, shape, shape[0])[0])
        kind, b = self.pick("Add", "Add", "Mul", "Sub", "Max", "Concat"), self.pick(x, a, b, b)
        if kind == "Concat":
            return self.g.Concat(b, a, axis=1), (2 * shape[0], *shape[1:])
        return getattr(self.g, kind)(*self.pick((a, b), (b, a))), shape

    def gate(self, x, shape):
        """SiLU, or squeeze-and-excitation, with a sigmoid that is exact."""
        y = self.rounded(self.conv(x, shape, shape[0])[0])
        squeezed = self.conv(self.g.GlobalMaxPool(y), (shape[0], *[1] * len(shape[1:])), shape[0])[0]
        gate = self.g.HardSigmoid(self.pick(y, self.rounded(squeezed)), alpha=0.25)
        return self.g.Mul(self.pick(x, y), self.rounded(gate)), shape

    def activate(self, x, shape):
        g, (y, shape) = self.g, self.pick((x, shape), self.conv(x, shape))
        return self.pick(g.Relu(y), g.Clip(y, -0.3, 1.1), g.LeakyRelu(y, alpha=0.25), g.Neg(y)), shape

    def move(self, x, shape):
        g, (*others, last), flat = self.g, shape, [1] * (len(shape) - 2)
        pads, mode = [0] * len(shape), self.pick("constant", "constant", "edge")
        return self.pick(
            (g.Pad(x, [*pads, 1, *pads, 2], self.pick(0.0, 0.3, 99.0), mode=mode), (*others, last + 3)),
            (g.Resize(x, "", [1.0, 1.0, *flat, 2.0]), (*others, 2 * last)),
            (g.MaxPool(x, kernel_shape=[*flat, 3], pads=[*pads[2:], 1] * 2), shape),
            (g.Split(g.Concat(x, x, axis=-1), [1, 2 * last - 1], axis=-1, outputs=2)[1], (*others, 2 * last - 1)),
            (g.Gather(x, [0, -1], axis=-1), (*others, 2)),
            (g.Slice(x, [0], [1], [-1]), (*others, 1)),
            (g.Transpose(x, perm=[0, *range(len(shape), 0, -1)]), shape[::-1]),
        )
