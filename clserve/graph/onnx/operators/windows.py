"""The attributes that convolutions and pools share."""

from collections.abc import Sequence

from clserve.errors import InputError
from clserve.graph.graph import Value
from clserve.graph.onnx.node import OnnxNode
from clserve.ops.limits import MAX_WINDOW
from clserve.ops.window import Axis, span

FLAT = Axis(size=1, out=1, kernel=1, stride=1, dilation=1, before=0, after=0)


def refuse_past_3d(node: OnnxNode) -> str | None:
    return "it has more than 3 spatial axes" if len(node.get("kernel_shape", ())) > 3 else None


def sliding_axes(node: OnnxNode, x: Value, kernel: Sequence[int]) -> list[Axis]:
    """The output size, `out`, ignores `ceil_mode`."""
    axes = []
    for axis in _given_axes(node, x, kernel):
        if _is_same(node):
            axis = _with_total_padding(
                node, axis, max((-(-axis.size // axis.stride) - 1) * axis.stride + axis.span - axis.size, 0)
            )
        axes.append(axis._replace(out=(axis.size + axis.before + axis.after - axis.span) // axis.stride + 1))
    return axes


def transposed_axes(node: OnnxNode, x: Value, kernel: Sequence[int]) -> list[Axis]:
    """`before` and `after` are the elements cropped from the full result."""
    axes, count = [], len(kernel)
    extras, wanted = node.get("output_padding", [0] * count), node.get("output_shape", [None] * count)[-count:]
    for axis, extra, out in zip(_given_axes(node, x, kernel), extras, wanted, strict=True):
        full = (axis.size - 1) * axis.stride + axis.span + extra
        if out is not None or _is_same(node):
            cropped = full - (axis.size * axis.stride if out is None else out)
            axis = _with_total_padding(node, axis, cropped) if cropped > 0 else axis._replace(before=0, after=cropped)
        axes.append(axis._replace(out=full - axis.before - axis.after))
    return axes


def _is_same(node: OnnxNode) -> bool:
    return node.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _with_total_padding(node: OnnxNode, axis: Axis, total: int) -> Axis:
    before = total // 2 if node.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def _given_axes(node: OnnxNode, x: Value, kernel: Sequence[int]) -> list[Axis]:
    count = len(kernel)
    if x.rank != count + 2 or not 1 <= count <= 3:
        raise InputError(f"a window of {tuple(kernel)} does not fit a tensor of shape {x.shape}")
    pads = (node.get("auto_pad") != "VALID" and node.get("pads")) or [0] * 2 * count
    columns = (
        kernel,
        node.get("strides") or [1] * count,
        node.get("dilations") or [1] * count,
        pads[:count],
        pads[count:],
    )
    axes = [Axis(size, 0, *rest) for size, *rest in zip(x.shape[2:], *columns, strict=True)]
    for axis in axes:
        steps = axis.kernel, axis.stride, axis.dilation, span(axis.kernel, axis.dilation)
        if min(steps) < 1 or max(*steps, abs(axis.before), abs(axis.after)) > MAX_WINDOW:
            raise InputError(f"a window's size, stride, dilation and padding must be from 1 to {MAX_WINDOW}")
    return axes
