"""Finds the axes of a model's outputs whose sizes do not depend on its input."""

import contextlib
from collections.abc import Callable, Collection

from clserve.errors import InputError
from clserve.jobs.transforms.adapter import InputAdapter
from clserve.jobs.transforms.batching import RowSchema
from clserve.jobs.transforms.columns import Sizes
from clserve.ops.spec import Spec

# Tried in turn. The first keeps a multiple of any usual stride, and is large enough to show in the result.
_RESIZINGS: list[Callable[[int], int]] = [lambda n: n + 256, lambda n: n * 2, lambda n: n // 2, lambda n: n + 1]


def fixed_sizes(adapter: InputAdapter, schema: RowSchema, rows: int, is_images: bool) -> dict[str, Sizes]:
    """Exporters declare sizes loosely, so this infers them for other inputs. 4-D ones are in NCHW."""
    declared = [shape for shape in adapter.row_shapes.values() if shape is not None]
    axes = range(2 if is_images else max(len(shape) for _, shape, _ in schema))
    free = [axis for axis in axes if not declared or any(shape[axis : axis + 1] == (None,) for shape in declared)]
    groups = [[axis] for axis in free] + [free] * (len(free) > 1)  # an image may have to stay square
    others = [found for group in groups if (found := _resized_outputs(adapter, schema, rows, group))]
    return {
        name: tuple(
            size if size and all(other[name].shape[axis : axis + 1] == (size,) for other in others) else None
            for axis, size in enumerate(y.shape)
        )[1:]
        for name, y in adapter.adapt(schema, rows).outputs.items()
    }


def _resized_outputs(adapter: InputAdapter, schema: RowSchema, rows: int, axes: Collection[int]) -> dict[str, Spec]:
    declared = adapter.row_shapes

    def is_free(name: str | None, axis: int) -> bool:
        shape = declared[name] if name else next(iter(declared.values()))
        return axis in axes and (shape is None or shape[axis : axis + 1] == (None,))

    for resize in _RESIZINGS:
        other = tuple(
            (name, tuple(resize(size) if is_free(name, axis) else size for axis, size in enumerate(shape)), dtype)
            for name, shape, dtype in schema
        )
        with contextlib.suppress(InputError):
            return adapter.adapt(other, rows).outputs
    return {}
