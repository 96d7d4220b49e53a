"""GridSample, which reads images at points that the batch gives."""

from typing import get_args

from clserve.errors import InputError
from clserve.graph.graph import Value
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.primitives import GridPadding, GridSample
from clserve.graph.tracer import Tracer
from clserve.ops.spec import is_float

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _refuse(node: OnnxNode) -> str | None:
    mode, padding = node.get("mode", "linear"), node.get("padding_mode", "zeros")
    is_known = mode in _TAPS and padding in get_args(GridPadding)
    return None if is_known else f"the mode {mode} with the padding {padding} is not supported"


@operator("GridSample", refuse=_refuse, float32_only=True)
def grid_sample(t: Tracer, node: OnnxNode, x: Value, grid: Value) -> Value:
    if not is_float(x.dtype):
        raise InputError(f"expected floats, got {x.dtype}")
    if x.rank < 3 or 0 in x.shape[2:] or (grid.rank, grid.shape[0], grid.shape[-1]) != (x.rank, x.shape[0], x.rank - 2):
        raise InputError(f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    primitive = GridSample(
        tuple(range(2, x.rank)),
        taps=_TAPS[node.get("mode", "linear")],
        padding=node.get("padding_mode", "zeros"),
        align_corners=bool(node.get("align_corners")),
    )
    points = t.reshape(grid, (grid.shape[0], 1, *grid.shape[1:]))
    return t.emit(primitive, [x, points], (*x.shape[:2], *grid.shape[1:-1]))
