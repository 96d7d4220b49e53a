"""Adapts a job's model to its rows: adds steps around it, infers the results' shapes, and explains a mismatch."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.graph.model import Model, model_inputs, model_outputs, with_row_axis
from clserve.graph.pixel_mask import WithPixelMask, has_pixel_mask
from clserve.graph.tiling.fitting import accepted_tile, make_tiled
from clserve.images.geometry import Geometry
from clserve.jobs.spec import JobSpec
from clserve.jobs.transforms.batching import RowSchema
from clserve.jobs.transforms.decoding import RowShape
from clserve.jobs.transforms.heads import check_pooling, kept_outputs, named_outputs, with_head
from clserve.ops import Normalize, Op, Pad, Sequential
from clserve.ops.batches import Given, as_batch, blank, describe
from clserve.ops.interface import infer, layers_of, named_inputs, takes_dict, takes_files
from clserve.ops.spec import Layout, Spec

_SCHEMAS_KEPT = 1024


class AdaptedOp(NamedTuple):
    op: Op  # with `Normalize` in front, if these rows need it, and the job's steps behind
    outputs: dict[str, Spec]  # those that the job keeps, 4-D ones in NCHW
    input_bytes: int
    result_bytes: int


def source_inputs(spec: JobSpec, op: Op) -> list[str]:
    """The model's inputs that the source must have. A job on images supplies a `pixel_mask` itself."""
    names = list(named_inputs(op))
    is_on_images = spec.detect or spec.mean or spec.std or Geometry.of_job(spec) != Geometry()
    return names[:1] if is_on_images and isinstance(op, Model) and has_pixel_mask(op) else names


class InputAdapter:
    def __init__(self, spec: JobSpec, op: Op, images: bool) -> None:
        if takes_files(op):
            raise InputError("a job decodes its images itself. Leave DecodeImage out, and give --resize and --crop")
        self._spec, self.op, self._images = spec, op, images
        self.layout: Layout = "NHWC" if images else spec.input_layout or spec.model_layout
        self.adapt = functools.lru_cache(_SCHEMAS_KEPT)(self._adapt)
        self._normalized = functools.cache(self._with_normalize)
        self._tiled = functools.cache(make_tiled)
        first, last = layers_of(op)[0], layers_of(op)[-1]
        self._output_name = model_outputs(last)[0] if isinstance(last, Model) else "output"
        self._inputs = model_inputs(first) if isinstance(first, Model) else []
        self._model_layout = first.layout if isinstance(first, Model) else "NCHW"
        self._fed = op  # with any input that the job supplies itself
        if images and isinstance(op, Model) and has_pixel_mask(op):
            self._fed, self._inputs = WithPixelMask(op=op), self._inputs[:1]
        if parameters := [each.name for each in self._inputs if each.is_parameter or each.sizes == ()]:
            raise InputError(f"the model's inputs {parameters} have no rows. Export it with them as constants")
        if takes_dict(self._fed) and (spec.mean or spec.std):
            raise InputError("--mean and --std are for a model with one input")
        if takes_dict(self._fed) and spec.tile:
            raise InputError("--tile is for a model with one input")
        if spec.tile and spec.normalize and spec.model_layout == "NCHW":
            raise InputError("--normalize would run along the width of each tile. Leave it out, or use --postprocess")
        check_pooling(spec, self._inputs)
        if isinstance(last, Model):
            named_outputs(spec, model_outputs(last))

    @property
    def declared_rows(self) -> int | None:
        return next((each.fixed_rows for each in self._inputs if each.fixed_rows), None)

    @property
    def row_shapes(self) -> dict[str, RowShape]:
        """The shape of a row of each model input, in the layout of the job's files."""
        if not self._inputs:
            return {"": None if all(isinstance(leaf, Pad) for leaf in layers_of(self.op)) else (None,) * 3}
        order = (1, 2, 3) if self._model_layout == self.layout else (2, 3, 1) if self.layout == "NHWC" else (3, 1, 2)
        return {
            each.name: each.sizes and (tuple(each.sizes[n] for n in order) if len(each.sizes) == 4 else each.sizes[1:])
            for each in self._inputs
        }

    @property
    def _fixed_size(self) -> tuple[int | None, ...]:
        """The height and width that the model declares."""
        shape = next(iter(self.row_shapes.values())) or ()
        return (None, None) if len(shape) != 3 else shape[:2] if self.layout == "NHWC" else shape[1:]

    def with_row_axis(self, outputs: list[str]) -> "InputAdapter":
        """For a model that runs one row at a time, and gives these outputs without a batch axis."""
        *others, last = layers_of(self.op)
        if not outputs or not isinstance(last, Model):
            return self
        last = with_row_axis(last, outputs)
        return InputAdapter(self._spec, Sequential(*others, last, name=self.op.label) if others else last, self._images)

    def _adapt(self, schema: RowSchema, rows: int) -> AdaptedOp:
        """Raises `InputError` if the model cannot take a batch of such rows."""
        batch = {name: blank((rows, *shape), dtype) for name, shape, dtype in schema}
        op, given = self._accepting(schema, batch)
        outputs = self._outputs(op, given)
        kept = kept_outputs(self._spec, outputs)
        # Otherwise planning adds the batch axis, or refuses the job.
        if all(outputs[name].shape[:1] == (rows,) for name in kept):
            op = with_head(self._spec, op, kept, has_others=len(kept) < len(outputs))
            outputs = self._outputs(op, given)
        if self._spec.tile and isinstance(given, Spec):
            op = self._tiled(op, given, self._spec.tile, self._spec.overlap)
            outputs = self._outputs(op, Spec.of(next(iter(batch.values())), self.layout))
        outputs = {name: outputs[name] for name in kept if name in outputs} or outputs  # pooling renames its one
        result_bytes = sum(y.size * y.dtype.itemsize for y in outputs.values())
        return AdaptedOp(op, outputs, sum(array.nbytes for array in batch.values()), result_bytes)

    def _accepting(self, schema: RowSchema, batch: dict[str | None, np.ndarray]) -> tuple[Op, Given]:
        *others, last = self._candidates(schema[0][2])
        for op in others:
            with contextlib.suppress(InputError):
                return op, self._checked(op, batch)
        try:
            return last, self._checked(last, batch)
        except InputError as error:
            given = " and ".join(f"{dtype} of shape {shape}" for _, shape, dtype in schema)
            given = f"an image of {schema[0][1][0]}x{schema[0][1][1]}" if self._images else f"a row of {given}"
            # Drops the mention of the added `Normalize`, and the advice that is meant for Python callers.
            cause = str(error).split(f"({self.op.label}), ", last is not self._fed)[-1].split(". Put ops.Norm")[0]
            raise InputError(f"{self.op.label} cannot take {given}: {cause}.{self._advice(schema)}") from None

    def _candidates(self, dtype: np.dtype) -> list[Op]:
        """The ops to try, in order."""
        if self._spec.mean or self._spec.std:
            if dtype != np.uint8 and dtype.kind != "f":
                raise InputError(f"--mean and --std are for uint8 or for floats from 0 to 1, got {dtype}")
            return [self._normalized(1 / 255 if dtype == np.uint8 else 1)]
        return [self._fed, self._normalized(1 / 255)] if self._images else [self._fed]

    def _with_normalize(self, scale: float) -> Op:
        normalize = Normalize(mean=self._spec.mean or (0,), std=self._spec.std or (1,), scale=scale)
        return Sequential(normalize, self._fed, name=self.op.label)

    def _checked(self, op: Op, batch: dict[str | None, np.ndarray]) -> Given:
        """What the op is given of this batch, which may be one tile."""
        given = describe(op, as_batch(op, batch.get(None, batch)), self.layout)
        if self._spec.tile and isinstance(given, Spec):
            return accepted_tile(op, given, self._spec.tile, self._fixed_size)
        infer(op, given)
        return given

    def _outputs(self, op: Op, given: Given) -> dict[str, Spec]:
        results = infer(op, given)
        return results if isinstance(results, dict) else {self._output_name: results}

    def _advice(self, schema: RowSchema) -> str:
        (_, shape, dtype), wanted = schema[0], next(iter(self.row_shapes.values()))
        if not self._images and dtype == np.uint8 and not (self._spec.mean or self._spec.std):
            return " For pixels, give --mean and --std" + self._layout_advice(shape)
        if not self._images:
            return self._layout_advice(shape)
        if wanted is None or len(wanted) != 3:
            return ""
        if wanted[0] in (1, 3, 4) and wanted[2] not in (1, 3, 4):
            return f" The model may need --model-layout {'NHWC' if self._model_layout == 'NCHW' else 'NCHW'}"
        if wanted[1] in (1, 3, 4) and wanted[2] not in (1, 3, 4):
            return " The model may need --model-layout NHWC"
        is_fixed = wanted[0] and wanted[1] and not self._spec.tile
        return f" Give --resize {wanted[0]}x{wanted[1]}, or --crop" if is_fixed else ""

    def _layout_advice(self, shape: tuple[int, ...]) -> str:
        looks_nhwc = len(shape) == 3 and shape[-1] in (1, 3, 4) and self.layout == "NCHW"
        return " (if channels come last, --input-layout NHWC says so)" * looks_nhwc
