"""Seeded random graphs, with ONNX Runtime as their judge.

Each step reads tensors that earlier ones gave, so that operators meet each other's strides, offsets, orders and dtypes.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support.text import expected

F16, F32, F64, I32, I64, U8, BOOL = map(np.dtype, ("f2", "f4", "f8", "i4", "i8", "u1", "?"))
SIZES = 1, 2, 3, 4, 5, 8, 9, 16, 17
MOST_ELEMENTS = 20_000
# ONNX Runtime takes some of these through floats or 32 bits, and lacks others for some integers.
ASK_THE_STANDARD = "Max", "Min", "Clip", "Reduce", "Pow", "Sign", "Where", "Pad", "Arg", "Mod"


class Tensor(NamedTuple):
    name: str
    array: np.ndarray
    is_exact: bool  # every implementation gives the same bits, so a rounding or a comparison may follow
    scale: float  # the largest float that it was computed from, which bounds its absolute error

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)


class DoesNotApplyError(Exception):
    pass


def need(condition):
    if not condition:
        raise DoesNotApplyError


class RandomGraph:
    """With `by_row`, no step mixes the entries of the first axis, and its size is not written into any."""

    def __init__(self, seed, rows, by_row, steps=7):
        self.random, self.first_axis = np.random.default_rng(seed), int(by_row)
        self.opset = self.pick([11, 12, 13, 14, 17, 18, 19, 21])
        self.nodes, self.constants = [], {}
        shape = (rows, *(self.pick(SIZES) for _ in range(self.pick([1, 2, 3, 3, 3, 4]))))
        shape = tuple(min(size, 5) if math.prod(shape) > 4000 and axis else size for axis, size in enumerate(shape))
        dtype = self.pick([F32, F32, F32, I64, I32, U8])
        shapes = [shape, *(self.broadcast_shape(shape, keep_rank=True) for _ in range(self.pick([0, 1, 2])))]
        self.inputs = [self.tensor(f"x{index}", self.values(each, dtype)) for index, each in enumerate(shapes)]
        self.tensors = self.inputs[:1]
        for shared in self.inputs[1:]:
            self.tensors.append(self.node("Add" if dtype != U8 or self.opset > 13 else "Max", *self.either_way(shared)))
        kinds = [getattr(self, name) for name in sorted(vars(RandomGraph)) if name.startswith("with_")]
        while len(self.tensors) < len(self.inputs) + steps:
            self.try_step(self.pick(kinds), self.pick([self.tensors[-1]] * 3 + [self.pick(self.tensors)]))
        read = {name for node in self.nodes for name in node.input} - {self.tensors[-1].name}
        self.outputs = [y for y in self.tensors[1:] if y.name not in read or self.random.random() < 0.15]

    def either_way(self, other):
        return (self.tensors[-1], other)[:: self.pick([1, -1])]

    def try_step(self, step, x):
        count = len(self.nodes)
        try:
            y = step(x)
            need(0 < y.array.size <= MOST_ELEMENTS and 1 <= y.rank <= 6 and y.scale < 1e4)
            self.tensors.append(y)
        except DoesNotApplyError:
            del self.nodes[count:]

    def model(self, declared_rows):
        """`declared_rows` is the size or the name of the batch axis."""
        rows = len(self.inputs[0].array)
        shapes = [(declared_rows if len(x.array) == rows else 1, *x.shape[1:]) for x in self.inputs]
        return self.as_model(self.nodes, self.inputs, shapes, [y.name for y in self.outputs])

    def as_model(self, nodes, inputs, shapes, outputs):
        read = {name for node in nodes for name in node.input}
        graph = helper.make_graph(
            nodes,
            "random",
            [helper.make_tensor_value_info(x.name, code(x.dtype), s) for x, s in zip(inputs, shapes, strict=True)],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def results(self, batch):
        """For other inputs than those that it was made with."""
        arrays = self.constants | batch
        for node in self.nodes:
            arrays.update(zip(node.output, self.evaluate(node, arrays), strict=True))
        return [arrays[y.name] for y in self.outputs]

    def evaluate(self, node, arrays):
        inputs = [self.tensor(name, arrays[name]) for name in dict.fromkeys(node.input) if name]
        inputs = [x for x in inputs if x.name not in self.constants]
        model = self.as_model([node], inputs, [x.shape for x in inputs], node.output)
        first = arrays[node.input[node.op_type == "Where"]]
        if first.dtype.kind in "iub" and node.op_type.startswith(ASK_THE_STANDARD):
            results = ReferenceEvaluator(model).run(None, {x.name: x.array for x in inputs})
            return [np.asarray(y) for y in results]
        return expected(model, *(x.array for x in inputs))

    def node(self, kind, *inputs, exact=True, outputs=1, **attributes):
        """An input that is no `Tensor` becomes an initializer. Of several outputs it gives one."""
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(np.asarray(x)) for x in inputs]
        names = [f"{kind.lower()}{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(kind, [x.name if x else "" for x in inputs], names, **attributes)
        inputs = [x for x in inputs if x]
        self.nodes.append(node)
        name, y = self.pick(list(zip(names, self.evaluate(node, {x.name: x.array for x in inputs}), strict=True)))
        scale = max(self.tensor(name, y).scale, *(x.scale for x in inputs))
        return Tensor(name, y, exact and all(x.is_exact for x in inputs), scale)

    def tensor(self, name, array):
        return Tensor(name, array, True, float(np.abs(array).max(initial=0)) if array.dtype in (F16, F32) else 0)

    def constant(self, array):
        self.constants[name := f"k{len(self.constants)}"] = array
        return self.tensor(name, array)

    def listed(self, kind, x, since, name, values, **attributes):
        """For a list that is an attribute before the opset `since`, and then an input."""
        if self.opset < since:
            return self.node(kind, x, **{name: values}, **attributes)
        return self.node(kind, x, np.int64(values), **attributes)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def axis(self, x):
        need(x.rank > self.first_axis and x.array.size)
        return self.pick(range(self.first_axis, x.rank))

    def spelt(self, axis, x):
        return self.pick([axis, axis - x.rank])

    def values(self, shape, dtype):
        """Floats are quarters, so that their sums are exact. Wide integers are past what float32 holds."""
        if dtype.kind == "f":
            return np.asarray(self.random.integers(-12, 13, shape) / 4, dtype)
        low, high = {I64: (-(2**44), 2**44), I32: (-(2**25), 2**25), U8: (0, 100), BOOL: (0, 2)}[dtype]
        return np.asarray(self.random.integers(low, high, shape), dtype)

    def weight(self, *shape):
        return (self.random.standard_normal(shape) / math.prod(shape[1:]) ** 0.5).astype(F32)

    def broadcast_shape(self, shape, keep_rank=False):
        sizes = [self.pick([1, size, size]) for size in shape]
        return tuple(
            sizes if keep_rank else ([1] * self.first_axis + sizes[self.first_axis :])[self.pick([0, 0, 1, 2]) :]
        )

    def partner(self, x):
        """Something that broadcasts with `x`: an earlier tensor, or a constant that may need folding."""
        earlier = [y for y in self.tensors if (y.dtype, y.rank) == (x.dtype, x.rank) and fits(x.shape, y.shape)]
        if earlier and self.pick([True, False]):
            return self.pick(earlier)
        return self.constant(self.values(self.broadcast_shape(x.shape), x.dtype))

    def as_float(self, x):
        if x.dtype in (I32, I64):
            x = self.node("Mod", x, x.dtype.type(7))
        return x if x.dtype == F32 else self.node("Cast", x, to=code(F32))

    def as_number(self, x):
        return x if x.dtype in (F32, I32, I64) else self.node("Cast", x, to=code(self.pick([F32, I32])))

    def as_wide_integer(self, x):
        need(x.is_exact)
        return x if x.dtype in (I32, I64) else self.with_large_integers(x)

    def as_images(self, x):
        need(3 <= x.rank <= 5)
        return self.as_float(x)

    # Views and moves.

    def with_transpose(self, x):
        rest = self.random.permutation(range(self.first_axis, x.rank)).tolist()
        return self.node("Transpose", x, perm=[*range(self.first_axis), *rest])

    def with_reshape(self, x):
        axis, shape = self.axis(x), [0] * self.first_axis + list(x.shape[self.first_axis :])
        if axis + 1 < x.rank and self.pick([True, False]):
            return self.node("Reshape", x, [*shape[:axis], -1, *shape[axis + 2 :]])
        factor = self.pick([size for size in range(1, 5) if x.shape[axis] % size == 0])
        return self.node("Reshape", x, [*shape[:axis], factor, -1, *shape[axis + 1 :]])

    def with_reshape_by_shape(self, x):
        leading = self.node("Slice", self.node("Shape", x), [0], [self.pick(range(x.rank)) + 1])
        return self.node("Reshape", x, self.node("Concat", leading, [-1], axis=0))

    def with_squeeze(self, x):
        if ones := [axis for axis in range(1, x.rank) if x.shape[axis] == 1]:
            return self.listed("Squeeze", x, 13, "axes", [self.spelt(self.pick(ones), x)])
        return self.listed("Unsqueeze", x, 13, "axes", [self.pick([self.axis(x), -1])])

    def with_slice(self, x):
        axis, step = self.axis(x), self.pick([1, 1, 2, 3, -1, -2])
        start = self.pick(range(-(-x.shape[axis] // 2)))
        start, end = (start, self.pick([2**62, -1])) if step > 0 else (-1 - start, self.pick([-(2**62), 0]))
        return self.node("Slice", x, [start], [end], [self.spelt(axis, x)], [step])

    def with_split(self, x):
        size = x.shape[axis := self.axis(x)]
        need(size > 1)
        first = self.pick(range(1, size))
        return self.listed("Split", x, 13, "split", [first, size - first], axis=self.spelt(axis, x), outputs=2)

    def with_concat(self, x):
        axis = self.axis(x)
        alike = [
            y
            for y in self.tensors
            if (y.dtype, y.rank, without(y.shape, axis)) == (x.dtype, x.rank, without(x.shape, axis))
        ]
        return self.node(
            "Concat", *(self.pick(alike or [x]) for _ in range(self.pick([1, 2]))), x, axis=self.spelt(axis, x)
        )

    def with_expand(self, x):
        axis = self.axis(x)
        x = x if x.shape[axis] == 1 else self.listed("Unsqueeze", x, 13, "axes", [axis])
        return self.node("Expand", x, [self.pick([2, 3, 8]) if each == axis else 1 for each in range(x.rank)])

    def with_tile(self, x):
        return self.node("Tile", x, [1 if axis < self.first_axis else self.pick([1, 1, 2]) for axis in range(x.rank)])

    def with_gather(self, x):
        size = x.shape[axis := self.axis(x)]
        indices = self.random.integers(-size, size, self.pick([(), (1,), (4,), (2, 3)]), self.pick([I32, I64]))
        return self.node("Gather", x, indices, axis=self.spelt(axis, x))

    def with_embedding(self, x):
        x = self.as_wide_integer(x)
        table = self.values((11, self.pick([1, 3, 8])), self.pick([F32, I64]))
        return self.node("Gather", table, self.node("Mod", x, x.dtype.type(11)))

    def with_pad(self, x):
        x = self.as_number(x)
        mode = self.pick(["constant", "constant", "edge", "reflect", *["wrap"] * (self.opset > 18)])
        most = [0 if axis < self.first_axis else min(size - 1, 2) for axis, size in enumerate(x.shape)]
        crops = mode == "constant" and x.dtype == F32
        pads = [self.pick(range(-(crops and limit > 1), limit + 1)) for limit in most * 2]
        return self.node("Pad", x, pads, *[self.values((), x.dtype)] * (mode == "constant"), mode=mode)

    def with_moves_in_another_dtype(self, x):
        need(x.is_exact and x.dtype in (I32, I64))
        y = self.node("Cast", x, to=code(np.dtype(self.pick(["i1", "u2", "i2", "u8", "f8", "?"]))))
        for _ in range(2):
            y = self.pick([self.with_transpose, self.with_slice, self.with_gather, self.with_concat])(y)
        return self.node("Cast", y, to=code(I64 if y.dtype.itemsize == 8 else I32))

    def with_depth_to_space(self, x):
        x = self.as_float(x)
        need(x.rank == 4)
        if x.shape[1] % 4 == 0:
            return self.node("DepthToSpace", x, blocksize=2, mode=self.pick(["DCR", "CRD"]))
        need(x.shape[2] % 2 == x.shape[3] % 2 == 0)
        return self.node("SpaceToDepth", x, blocksize=2)

    # Element-wise arithmetic.

    def with_arithmetic(self, x):
        x = self.as_number(x)
        y = self.node(self.pick(["Add", "Sub", "Max", "Min"]), *(x, self.partner(x))[:: self.pick([1, -1])])
        need(x.dtype != I32 or np.abs(y.array).max() < 2**28)
        return y

    def with_product(self, x):
        x = self.as_number(x)
        if x.dtype == F32:
            return self.node("Mul", x, self.partner(x), exact=False)
        need(np.abs(x.array).max() < np.iinfo(x.dtype).max // 64)
        return self.node("Mul", x, self.random.integers(-3, 4, self.broadcast_shape(x.shape), x.dtype))

    def with_large_integers(self, x):
        need(x.is_exact and x.dtype != I64)
        whole = self.node("Cast", x, to=code(I64))
        return self.node("Add", self.node("Mul", whole, np.int64(100_003)), np.int64(2**40 + 1))

    def with_integer_division(self, x):
        x = self.as_wide_integer(x)
        divisors = self.random.choice([-1000, -7, -1, 1, 3, 65_537], self.broadcast_shape(x.shape)).astype(x.dtype)
        kind = self.pick(["Div", "Mod", "Mod"])
        return self.node(kind, x, divisors, **{"fmod": self.pick([0, 1])} if kind == "Mod" else {})

    def with_doubles(self, x):
        x = self.as_wide_integer(x)
        y = self.node("Cast", x, to=code(F64))
        for _ in range(self.pick([0, 1, 2])):
            y = self.pick([self.with_transpose, self.with_slice, self.with_gather, self.with_double_arithmetic])(y)
        y = self.node("Div", y, np.float64(self.pick([3, 10, 1000])))
        return self.node("Cast", self.node(self.pick(["Floor", "Ceil", "Round"]), y), to=code(x.dtype))

    def with_double_arithmetic(self, x):
        need(x.dtype == F64)
        if self.pick([True, False]):
            return self.node(self.pick(["Add", "Sub", "Max"]), x, self.values(self.broadcast_shape(x.shape), F64))
        return self.listed("ReduceMax", x, 18, "axes", [self.axis(x)])

    def with_rounded_division(self, x):
        x = self.as_float(x)
        need(x.is_exact)
        y = self.node(
            "Div",
            x,
            self.pick([np.float32(3), np.float32(0.75), self.node("Add", self.node("Abs", x), np.float32(0.25))]),
        )
        return self.node(self.pick(["Floor", "Ceil", "Round"]), self.pick([y, self.node("Sqrt", self.node("Abs", y))]))

    def with_function(self, x):
        x = self.as_float(x)
        kind = self.pick(
            ["Sigmoid", "Tanh", "Erf", "Sin", "Softplus", "Softsign", "Elu", "Selu", "HardSigmoid", "LeakyRelu"]
        )
        return self.node(kind, x, exact=False)

    def with_piecewise(self, x):
        x, kind = self.as_number(x), self.pick(["Abs", "Neg", "Relu", "Sign", "Clip"])
        need((kind != "Sign" or x.is_exact) and (x.dtype == F32 or kind in ("Abs", "Neg", "Sign")))
        return self.node(kind, x, *[self.pick([None, np.float32(-1)]), np.float32(1.5)] * (kind == "Clip"))

    def with_where(self, x):
        x = self.as_number(x)
        need(x.is_exact and (other := self.partner(x)).is_exact)
        mask = self.node(self.pick(["Less", "Greater", "Equal"]), x, other)
        mask = self.pick(
            [mask, self.node("Not", mask), self.node(self.pick(["And", "Or", "Xor"]), mask, self.partner(mask))]
        )
        return self.pick([mask, *[self.node("Where", mask, x, self.partner(x))] * 3])

    def with_cast(self, x):
        need(x.is_exact)
        if x.dtype == F32:
            return self.node("Cast", x, to=code(self.pick([I32, I64, BOOL, F16])))
        if x.dtype in (I32, I64) and self.pick([True, False]):
            return self.node("Cast", self.node("Mod", x, x.dtype.type(100)), to=code(U8))
        return self.node("Cast", x, to=code(self.pick([I64, BOOL])))

    def with_folded_constant(self, x):
        """A step on a constant, which is worked out on the host."""
        x, steps = self.as_number(x), sorted(name for name in vars(RandomGraph) if name.startswith("with_"))
        need((step := self.pick(steps)) != "with_folded_constant")
        tensors, self.tensors = self.tensors, []
        try:
            y = getattr(self, step)(self.constant(self.values((2, 4, 2, 4), self.pick([F32, x.dtype]))))
        finally:
            self.tensors = tensors
        need(y.array.size and y.dtype == x.dtype)
        picked = self.random.integers(y.array.size, size=x.shape[-1] if x.rank > self.first_axis else 1)
        return self.node("Add", x, self.node("Gather", self.node("Reshape", y, [-1]), picked))

    # Along axes.

    def with_reduction(self, x):
        x = self.as_number(x)
        kind = self.pick(["Sum", "Max", "Min"] + ["Mean", "L1", "L2", "LogSumExp"] * (x.dtype == F32))
        need(kind != "Sum" or x.dtype != I32)
        axes, settings = sorted({self.axis(x), self.axis(x)}), {"keepdims": self.pick([0, 1])}
        settings["exact"] = kind in ("Sum", "Max", "Min", "L1")
        return self.listed(f"Reduce{kind}", x, 13 if kind == "Sum" else 18, "axes", axes, **settings)

    def with_arg_reduction(self, x):
        x = self.as_number(x)
        need(x.is_exact)
        last = {"select_last_index": self.pick([0, 1])} if self.opset > 11 else {}
        return self.node(self.pick(["ArgMax", "ArgMin"]), x, axis=self.axis(x), keepdims=self.pick([0, 1]), **last)

    def with_softmax(self, x):
        return self.node(self.pick(["Softmax", "LogSoftmax"]), self.as_float(x), axis=self.axis(x), exact=False)

    def with_normalization(self, x):
        x, settings = self.as_float(x), {"epsilon": 0.5, "exact": False}
        if x.rank < 3 or self.pick([True, False]):
            axis = self.axis(x)
            return self.node("LayerNormalization", x, *self.values((2, *x.shape[axis:]), F32), axis=axis, **settings)
        scale, bias, mean, variance = self.values((4, x.shape[1]), F32)
        if self.pick([True, False]):
            return self.node("InstanceNormalization", x, scale, bias, **settings)
        return self.node("BatchNormalization", x, scale, bias, mean, np.abs(variance), **settings)

    def with_dense(self, x):
        need(x.rank > 1)
        x, outputs = self.as_number(x), self.pick([1, 5, 16])
        if x.dtype != F32:
            need(x.dtype == I64 and np.abs(x.array).max() < 2**50)
            return self.node("MatMul", x, self.random.integers(-2, 3, (x.shape[-1], outputs)))
        weight = self.weight(outputs, x.shape[-1])
        if x.rank == 2:
            return self.node("Gemm", x, weight, self.weight(outputs), transB=1, alpha=0.5, beta=2.0, exact=False)
        return self.node("MatMul", x, weight.T, exact=False)

    def with_matrix_product(self, x):
        need(x.rank > 2)
        x = self.as_float(x)
        turned = self.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return self.node("MatMul", *(x, self.node("Tanh", turned, exact=False))[:: self.pick([1, -1])])

    def window(self, x, dilates):
        """Never larger than the padded input."""
        sizes = [self.pick([1, 2, 3, 3]) for _ in x.shape[2:]]
        window = {"kernel_shape": sizes, "strides": [self.pick([1, 1, 2, 3]) for _ in sizes]}
        if all(stride <= size for stride, size in zip(window["strides"], sizes, strict=True)) and self.pick([0, 0, 1]):
            return window | {"auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER"])}
        steps = [self.pick([1, 1 + (dilates and length > 4)]) for length in x.shape[2:]]
        window |= {"pads": [self.pick(range(size)) for size in sizes * 2]} | ({"dilations": steps} if dilates else {})
        padded = np.array(x.shape[2:]) + np.reshape(window["pads"], (2, -1)).sum(0)
        need((padded > (np.array(sizes) - 1) * steps).all())
        return window

    def with_convolution(self, x):
        x = self.as_images(x)
        groups = self.pick([1, 1, x.shape[1], math.gcd(x.shape[1], 2)])
        outputs, window = groups * self.pick([1, 2, 4] if groups > 1 else [3, 4, 16, 24]), self.window(x, dilates=True)
        if self.pick([True, False]) and min(x.shape[2:]) > 2 and max(window.get("pads", [0])) < 2:
            kind, channels = "ConvTranspose", (x.shape[1], outputs // groups)
        else:
            kind, channels = "Conv", (outputs, x.shape[1] // groups)
        weight = self.weight(*channels, *window["kernel_shape"])
        y = self.node(kind, x, weight, self.weight(outputs), group=groups, exact=False, **window)
        return self.pick([lambda y: y, self.with_arithmetic, self.with_product, self.with_function])(y)

    def with_pool(self, x):
        x, kind = self.as_images(x), self.pick(["MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"])
        window = {} if kind.startswith("Global") else self.window(x, dilates=kind == "MaxPool")
        if kind == "AveragePool":
            window["count_include_pad"] = self.pick([0, 1])
        return self.node(kind, x, exact="Max" in kind, **window)

    def with_resize(self, x):
        need(x.rank == 4)
        mode = self.pick(["nearest", "linear", "cubic"])
        x = x if mode == "nearest" and x.dtype in (I32, U8) else self.as_float(x)
        scales = np.float32([1, 1, self.pick([1, 2, 0.5 if x.shape[2] % 2 == 0 else 4]), self.pick([2, 3])])
        transform = self.pick(["half_pixel", "asymmetric", *["align_corners"] * (mode != "nearest")])
        settings = {"mode": mode, "coordinate_transformation_mode": transform, "exact": mode == "nearest"}
        return self.node("Resize", x, np.float32([]), scales, **settings)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def fits(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first, second, strict=True))


def without(shape, axis):
    return shape[:axis] + shape[axis + 1 :]
