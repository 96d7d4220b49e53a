"""Chooses which of a model's outputs a job keeps, and the steps that follow them on the device."""

from collections.abc import Collection

from clserve.errors import InputError
from clserve.graph.head import EMBEDDING, WithHead
from clserve.graph.input_spec import InputSpec
from clserve.jobs.spec import JobSpec
from clserve.jobs.transforms.text import MASK
from clserve.ops import Op
from clserve.ops.spec import Spec
from clserve.specs.problems import suggestion

_TOKEN_OUTPUTS = "last_hidden_state", "token_embeddings"
_DETR_OUTPUTS = "logits", "pred_boxes"


def named_outputs(spec: JobSpec, available: Collection[str]) -> tuple[str, ...]:
    """Those of `--outputs`, if it is given. With pooling it may also name the result, which chooses nothing."""
    names = tuple(name for name in dict.fromkeys(spec.outputs or ()) if not (spec.pooling and name == EMBEDDING))
    for name in names:
        if name not in available:
            raise InputError(f"the model has no output {name!r}. {suggestion(name, available)}")
    return names


def kept_outputs(spec: JobSpec, outputs: dict[str, Spec]) -> tuple[str, ...]:
    names = named_outputs(spec, outputs)
    if spec.pooling and not names:
        names = tuple(name for name in _TOKEN_OUTPUTS if name in outputs)[:1]
        names = names or tuple(name for name, y in outputs.items() if len(y.shape) == 3)
    if spec.detect == "detr" and not names and outputs.keys() >= set(_DETR_OUTPUTS):
        names = _DETR_OUTPUTS
    names = names or tuple(outputs)
    if spec.pooling and len(names) > 1:
        raise InputError(f"--pooling takes the output that has the tokens. Choose it from {list(names)} with --outputs")
    return names


def check_pooling(spec: JobSpec, inputs: Collection[InputSpec]) -> None:
    """Mean pooling finds the mask by its name, and without one takes every position for a token."""
    masks = [each.name for each in inputs if "mask" in each.name.lower() and len(each.sizes or ()) in (0, 2)]
    if spec.pooling == "mean" and masks and MASK not in masks:
        raise InputError(
            f"--pooling mean would take in the padding, since the model's mask is named {masks[0]!r}. "
            f"Export it with the name {MASK!r}, or pool in --postprocess"
        )


def with_head(spec: JobSpec, op: Op, kept: tuple[str, ...], has_others: bool) -> Op:
    image_range = spec.image_range if spec.tile and spec.images else None  # floats would take four times the memory
    if not (has_others or image_range or spec.pooling or spec.softmax or spec.normalize or spec.argmax):
        return op
    logits = tuple(name for name in kept if "logits" in name.lower()) or kept
    return WithHead(
        op=op,
        outputs=kept,
        pooling=spec.pooling,
        softmax=logits if spec.softmax else (),
        normalize=spec.normalize,
        argmax=spec.argmax,
        image_range=image_range,
        layout=spec.model_layout,
    )
