"""Feeds an image model's `pixel_mask`, so that it takes images alone."""

from collections.abc import Mapping

import numpy as np

from clserve.graph.graph import Value, constant
from clserve.graph.input_spec import InputSpec
from clserve.graph.model import Model, model_inputs
from clserve.graph.tracer import Tracer
from clserve.graph.wrapper import Wrapper
from clserve.ops.batches import Batch, Specs
from clserve.ops.interface import infer, reference_of
from clserve.ops.spec import Spec, image_shape

PIXEL_MASK = "pixel_mask"


def has_pixel_mask(model: Model) -> bool:
    inputs = model_inputs(model)
    return len(inputs) == 2 and inputs[1].name == PIXEL_MASK and len(inputs[1].sizes or ()) == 3


class WithPixelMask(Wrapper):
    """The mask is all ones, since a job never pads an image to the size of another."""

    op: Model

    @property
    def _inputs(self) -> Mapping[str, bool]:
        return {self._images.name: False}

    @property
    def _takes_dict(self) -> bool:
        return False

    @property
    def _images(self) -> InputSpec:
        return model_inputs(self.op)[0]

    def _mask_for(self, x: Spec) -> Spec:
        (rows, _, height, width), mask = image_shape(x), model_inputs(self.op)[1]
        _, fixed_height, fixed_width = mask.sizes or ()
        return Spec((rows, fixed_height or height, fixed_width or width), mask.computed_dtype)

    def trace_inputs(self, tracer: Tracer, x: Value) -> dict[str, Value]:
        shape, dtype = self._mask_for(x.spec)
        return {self._images.name: x, PIXEL_MASK: tracer.expand(constant(1, dtype), shape)}

    def _infer(self, x: Spec) -> Specs:
        return infer(self.op, {self._images.name: x, PIXEL_MASK: self._mask_for(x)})

    def _reference(self, x: np.ndarray) -> Batch:
        return reference_of(self.op, {self._images.name: x, PIXEL_MASK: np.ones(*self._mask_for(Spec.of(x)))})
