"""How rows of a given form go through a job's model."""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.graph.model import Model, with_row_axis
from clserve.jobs.decoding import RowShape
from clserve.jobs.model import leaves, output_name
from clserve.jobs.reading import Form
from clserve.jobs.spec import JobSpec
from clserve.ops import Normalize, Op, Pad, Sequential
from clserve.ops.batches import as_batch, describe
from clserve.ops.spec import Layout, Spec

_FORMS_KEPT = 1024


class Fit(NamedTuple):
    op: Op  # with `Normalize` in front, if these rows need it
    outputs: dict[str, Spec]  # the wanted ones, in N, C, H, W
    input_bytes: int
    result_bytes: int


class Fitter:
    def __init__(self, spec: JobSpec, op: Op, images: bool) -> None:
        self._spec, self.op, self._images = spec, op, images
        self.layout: Layout = "NHWC" if images else spec.input_layout or spec.model_layout
        self.fit = functools.lru_cache(_FORMS_KEPT)(self._fit)
        self._normalized = functools.cache(self._with_normalize)
        first = leaves(op)[0]
        self._ports = first._ports if isinstance(first, Model) else []
        self._ports_layout = first.layout if isinstance(first, Model) else "NCHW"
        if parameters := [port.name for port in self._ports if port.is_parameter or port.sizes == ()]:
            raise InputError(f"the model's inputs {parameters} have no rows. Export it with them as constants")
        if op._takes_dict and (spec.mean or spec.std):
            raise InputError("--mean and --std are for a model with one input")

    @property
    def declared_rows(self) -> int | None:
        return next((port.fixed_rows for port in self._ports if port.fixed_rows), None)

    @property
    def row_shapes(self) -> dict[str, RowShape]:
        """Of each input, as the job's files hold it."""
        if not self._ports:
            return {"": None if all(isinstance(leaf, Pad) for leaf in leaves(self.op)) else (None,) * 3}
        order = (1, 2, 3) if self._ports_layout == self.layout else (2, 3, 1) if self.layout == "NHWC" else (3, 1, 2)
        return {
            port.name: port.sizes and (tuple(port.sizes[n] for n in order) if len(port.sizes) == 4 else port.sizes[1:])
            for port in self._ports
        }

    def with_row_axis(self, outputs: list[str]) -> "Fitter":
        """For a model that runs one row at a time, and gives these outputs without a batch axis."""
        *others, last = leaves(self.op)
        if not outputs or not isinstance(last, Model):
            return self
        last = with_row_axis(last, outputs)
        return Fitter(self._spec, Sequential(*others, last, name=self.op.label) if others else last, self._images)

    def _fit(self, form: Form, rows: int) -> Fit:
        """Raises `InputError` if they do not fit."""
        batch = {name: np.broadcast_to(np.zeros((), dtype), (rows, *shape)) for name, shape, dtype in form}
        *others, last = self._candidates(form[0][2])
        for op in others:
            with contextlib.suppress(InputError):
                return self._through(op, batch)
        try:
            return self._through(last, batch)
        except InputError as error:
            given = " and ".join(f"{dtype} of shape {shape}" for _, shape, dtype in form)
            given = f"an image of {form[0][1][0]}x{form[0][1][1]}" if self._images else f"a row of {given}"
            # Neither the job's own layers nor the advice for programs would help its user.
            cause = str(error).split(f"({self.op.label}), ", last is not self.op)[-1].split(". Put ops.Norm")[0]
            raise InputError(f"{self.op.label} cannot take {given}: {cause}.{self._advice(form)}") from None

    def _candidates(self, dtype: np.dtype) -> list[Op]:
        if self._spec.mean or self._spec.std:
            if dtype != np.uint8 and dtype.kind != "f":
                raise InputError(f"--mean and --std are for uint8 or for floats from 0 to 1, got {dtype}")
            return [self._normalized(1 / 255 if dtype == np.uint8 else 1)]
        return [self.op, self._normalized(1 / 255)] if self._images else [self.op]

    def _with_normalize(self, scale: float) -> Op:
        normalize = Normalize(mean=self._spec.mean or (0,), std=self._spec.std or (1,), scale=scale)
        return Sequential(normalize, self.op, name=self.op.label)

    def _through(self, op: Op, batch: dict[str | None, np.ndarray]) -> Fit:
        results = op._infer(describe(op, as_batch(op, batch.get(None, batch)), self.layout))
        named = results if isinstance(results, dict) else {output_name(op): results}
        return Fit(
            op,
            named,
            sum(array.nbytes for array in batch.values()),
            sum(math.prod(result.shape) * result.dtype.itemsize for result in named.values()),
        )

    def _advice(self, form: Form) -> str:
        (_, shape, dtype), wanted = form[0], next(iter(self.row_shapes.values()))
        if not self._images and dtype == np.uint8 and not (self._spec.mean or self._spec.std):
            return " For pixels, give --mean and --std" + self._layout_advice(shape)
        if not self._images:
            return self._layout_advice(shape)
        if wanted is None or len(wanted) != 3:
            return ""
        if wanted[0] in (1, 3, 4) and wanted[2] not in (1, 3, 4):
            return f" The model may need --model-layout {'NHWC' if self._ports_layout == 'NCHW' else 'NCHW'}"
        if wanted[1] in (1, 3, 4) and wanted[2] not in (1, 3, 4):
            return " The model may need --model-layout NHWC"
        return f" Give --resize {wanted[0]}x{wanted[1]}, or --crop" if wanted[0] and wanted[1] else ""

    def _layout_advice(self, shape: tuple[int, ...]) -> str:
        looks_nhwc = len(shape) == 3 and shape[-1] in (1, 3, 4) and self.layout == "NCHW"
        return " (if channels come last, --input-layout NHWC says so)" * looks_nhwc
