"""What the other packages may ask of any op. These are functions so that they are not part of an op's public API."""

from collections.abc import Mapping

from clserve.ops.base import Given, Op, Specs


def infer(op: Op, given: Given) -> Specs:
    """The results' shapes and dtypes. Raises `InputError` if the op cannot take `given`."""
    return op._infer(given)


def layers_of(op: Op) -> list[Op]:
    """The op itself, or the layers of a Sequential with nested ones flattened."""
    return list(op._leaves())


def named_inputs(op: Op) -> Mapping[str, bool]:
    """A model's inputs by name, and whether each is a parameter: a weight or a shape, not data."""
    return op._inputs


def takes_dict(op: Op) -> bool:
    return op._takes_dict


def takes_doubles(op: Op) -> bool:
    """Whether float64 input must reach the device as it is, since an integer result depends on it."""
    return op._takes_doubles
