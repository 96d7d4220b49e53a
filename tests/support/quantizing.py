"""Quantizes models with ONNX Runtime's own tool."""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

TYPES = {"u8": QuantType.QUInt8, "s8": QuantType.QInt8}


def quantized(model, form, batches=(), activations="u8", weights="s8", per_channel=True, **extra_options):
    """`form` is "QDQ", "QOperator" or "dynamic". `batches` of the input "x" calibrate the first two."""
    feeds = iter({"x": x} for x in batches)
    options = {"weight_type": TYPES[weights], "per_channel": per_channel, "extra_options": extra_options}
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(onnx.shape_inference.infer_shapes(model), source)
        logging.disable(logging.WARNING)
        try:
            if form == "dynamic":
                quantization.quantize_dynamic(source, result, **options)
            else:
                reader, options["activation_type"] = (
                    SimpleNamespace(get_next=lambda: next(feeds, None)),
                    TYPES[activations],
                )
                quantization.quantize_static(source, result, reader, QuantFormat[form], **options)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result)
