"""Einsum, as transposes, sums and matrix products of two operands at a time, from left to right."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from clserve.errors import InputError
from clserve.graph.graph import Value
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.tracer import Tracer

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")
_ELLIPSIS_LABELS = "0123456789"  # an ellipsis stands for the last few of these


class EinsumOperand(NamedTuple):
    value: Value
    labels: list[str]  # one for each axis

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.value.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, t: Tracer, *groups: Sequence[str]) -> Value:
        """With one axis for each group of labels. A label that it lacks has a size of 1."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return t.reshape(t.transpose(self.value, order), [math.prod(self.sizes(group)) for group in groups])

    def summed(self, t: Tracer, kept: Sequence[str]) -> "EinsumOperand":
        """Over all its other labels."""
        labels = [label for label in self.labels if label in kept]
        total = t.reduce("sum", self.value, [axis for axis, label in enumerate(self.labels) if label not in kept])
        return EinsumOperand(t.reshape(total, self.sizes(labels)), labels)


def _equation_of(node: OnnxNode) -> str:
    return str(node.get("equation", "")).replace(" ", "")


def _refuse(node: OnnxNode) -> str | None:
    return None if _EQUATION.fullmatch(_equation_of(node)) else f"the equation {node.get('equation')!r} is not valid"


@operator("Einsum", refuse=_refuse)
def einsum(t: Tracer, node: OnnxNode, *inputs: Value) -> Value:
    terms, output = _parse(_equation_of(node), inputs)
    sizes: dict[str, int] = {}
    for x, labels in zip(inputs, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise InputError(f"the shapes {[x.shape for x in inputs]} do not fit {node.get('equation')!r}")
    operands = []
    for x, labels in zip(inputs, terms, strict=True):
        operand = _diagonals(t, EinsumOperand(x, labels))
        # An axis that broadcasts is left out, so that a label has one size.
        own = [label for label in operand.labels if operand.sizes([label]) == [sizes.get(label, 1)]]
        operands.append(EinsumOperand(t.reshape(operand.value, operand.sizes(own)), own))
    result, *others = operands
    for index, operand in enumerate(others):
        result = _contract(t, result, operand, [*output, *(label for x in others[index + 1 :] for label in x.labels)])
    return result.summed(t, output).arranged(t, *output)


def _parse(equation: str, inputs: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input's axes, and of the output's."""
    left, arrow, right = equation.partition("->")
    terms = []
    for term, x in zip(left.split(","), inputs, strict=False):
        count = max(x.rank - len(term.replace("...", "")), 0)
        terms.append(list(term.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - count :])))
    every = [label for term in terms for label in term]
    if not arrow:
        right = "..." + "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    output = list(right.replace("...", "".join(label for label in _ELLIPSIS_LABELS if label in every)))
    ranks_fit = left.count(",") + 1 == len(inputs) and list(map(len, terms)) == [x.rank for x in inputs]
    if not ranks_fit or len(set(output) & set(every)) != len(output):
        raise InputError(f"the shapes {[x.shape for x in inputs]} do not fit {equation!r}")
    return terms, output


def _diagonals(t: Tracer, operand: EinsumOperand) -> EinsumOperand:
    """Leaves one axis for each label that is repeated."""
    x, labels = operand
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            size, others = x.shape[first], [axis for axis in range(x.rank) if axis not in (first, second)]
            if x.shape[second] != size:
                raise InputError(f"axes {first} and {second} of the shape {x.shape} have no diagonal")
            squares = t.reshape(t.transpose(x, [*others, first, second]), [*(x.shape[a] for a in others), size * size])
            diagonal = t.slice(squares, len(others), range(0, size * size, size + 1))
            return _diagonals(t, EinsumOperand(diagonal, [*(labels[axis] for axis in others), label]))
    return operand


def _contract(t: Tracer, a: EinsumOperand, b: EinsumOperand, kept: list[str]) -> EinsumOperand:
    """Their product, summed over the labels that are not kept."""
    a, b = a.summed(t, [*kept, *b.labels]), b.summed(t, [*kept, *a.labels])
    if a.value.data is not None and b.value.data is None:  # a constant on the right can be a dense layer's weight
        a, b = b, a
    stack = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if not depth or not (rows or columns) or 0 in a.sizes(depth):
        labels = [*a.labels, *columns]
        product = t.apply("multiply", a.arranged(t, *labels), b.arranged(t, *labels))
        return EinsumOperand(product, labels).summed(t, kept)
    product = t.matmul(a.arranged(t, *stack, rows, depth), b.arranged(t, *stack, depth, columns))
    return EinsumOperand(t.reshape(product, [*a.sizes(stack + rows), *b.sizes(columns)]), stack + rows + columns)
