"""Chooses how a model's outputs become a job's columns."""

import hashlib
import json
from typing import Any

from clserve.errors import InputError
from clserve.jobs.output.writer import Encoding
from clserve.jobs.planning.detectors import plan_detector
from clserve.jobs.planning.fixed_sizes import fixed_sizes
from clserve.jobs.planning.model import load_labels
from clserve.jobs.planning.preprocessing import Preprocessing
from clserve.jobs.planning.text import token_axes
from clserve.jobs.sources.source import Source
from clserve.jobs.spec import JobSpec
from clserve.jobs.transforms.adapter import InputAdapter
from clserve.jobs.transforms.columns import ColumnEncoder
from clserve.jobs.transforms.detection import DetectorThenHook
from clserve.jobs.transforms.image_files import ImageEncoder

_ORDERS = {("NHWC", "NCHW"): (0, 3, 1, 2), ("NCHW", "NHWC"): (0, 2, 3, 1)}


def plan_encoding(spec: JobSpec, source: Source, preprocessing: Preprocessing) -> tuple[Encoding, dict[str, Any]]:
    """Also gives the manifest's settings for it."""
    columns, adapter = _columns(spec, preprocessing), preprocessing.sample.adapter
    settings: dict[str, Any] = {"outputs": columns.outputs}
    if spec.pooling and spec.outputs and spec.outputs != columns.outputs:
        settings["pooled_output"] = spec.outputs
    if columns.labels is not None:
        settings["labels"] = hashlib.sha256(json.dumps(columns.labels).encode()).hexdigest()
    if columns.fixed_sizes:
        settings["fixed_size"] = columns.fixed_sizes
    if kept := _kept_types(spec, source, preprocessing.has_sizes):
        settings["keep_columns"] = kept
    encoding = Encoding(columns, kept=tuple(kept))
    detector = plan_detector(spec, preprocessing, columns.labels)
    if spec.postprocess is not None:
        from clserve.jobs.transforms.hooks.loading import load_hook  # imports Ray

        hook = load_hook("--postprocess", spec.postprocess)
        encoding, settings["postprocess"] = encoding._replace(postprocess=hook), hook.digest
        if detector:
            encoding = encoding._replace(postprocess=DetectorThenHook(detector, hook))
    elif detector:
        encoding = encoding._replace(postprocess=detector)
    elif spec.images:
        images = ImageEncoder(spec.images, *spec.image_range, adapter.layout == "NHWC", palette=spec.argmax)
        encoding = encoding._replace(images=images)
    if clashes := [name for name in encoding.names if name in kept or name == "id"]:
        raise InputError(f"the output would have two columns named {clashes[0]!r}, since a result has that name too")
    return encoding, settings


def _columns(spec: JobSpec, preprocessing: Preprocessing) -> ColumnEncoder:
    adapter, _, schema, rows, _ = preprocessing.sample
    outputs = tuple(adapter.adapt(schema, rows).outputs)
    if (spec.top_k or spec.images) and len(outputs) > 1:
        raise InputError(f"--top-k and --images take one output. Choose it from {list(outputs)} with --outputs")
    order = _ORDERS.get((adapter.layout, spec.model_layout), (0, 1, 2, 3))
    labels = None if spec.labels is None else load_labels(spec.labels)
    columns = ColumnEncoder(outputs, order, spec.top_k, labels, channels_last=spec.model_layout == "NHWC")
    if preprocessing.text:
        columns = columns._replace(token_axes=token_axes(preprocessing.text, adapter, rows))
        _check_padding_is_ignored(spec, preprocessing)
    if spec.fixed_size and not spec.detect:  # whose boxes have a fixed size anyway
        found = fixed_sizes(adapter, schema, rows, preprocessing.kind == "images")
        for name, axes in columns.token_axes.items():
            found[name] = tuple(None if axis in axes else size for axis, size in enumerate(found[name], 1))
        columns = columns._replace(fixed_sizes=found)
    return columns


def _check_padding_is_ignored(spec: JobSpec, preprocessing: Preprocessing) -> None:
    """These steps come before the padding is cut off."""
    if not preprocessing.text or spec.pooling:
        return
    (adapter, _, _, rows, _), steps = preprocessing.sample, ("softmax", "normalize", "argmax")
    if flags := [name.replace("_", "-") for name in (*steps, "top_k", "images") if getattr(spec, name)]:
        plain = InputAdapter(spec.model_copy(update=dict.fromkeys(steps, False)), adapter.op, False)
        outputs = plain.adapt(preprocessing.sample.schema, rows).outputs
        for name, axes in token_axes(preprocessing.text, plain, rows).items():
            if spec.top_k or spec.images or axes != (1,) or len(outputs[name].shape) != 3:
                raise InputError(
                    f"--{flags[-1]} would take in the padding, since {name!r} has a result for each token. "
                    "Use --pooling, or --postprocess, which gets each row at its own length"
                )


def _kept_types(spec: JobSpec, source: Source, has_sizes: bool) -> dict[str, str]:
    own, types = {field.name: str(field.type) for field in source.kept_schema or ()}, {}
    for name in spec.keep_columns or ():
        if name == "id":
            if (spec.id_column or "").casefold() != "id":
                raise InputError("the output has an `id` already. To fill it from that column, give --id-column id")
        elif name in own or has_sizes:
            types[name] = own.get(name, "int32")
        else:
            raise InputError(f"the input has no column {name!r}, and is not images, whose {name} could be kept")
    return types
