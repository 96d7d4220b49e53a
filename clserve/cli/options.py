"""The options that `bench` and `tune` share."""

from enum import StrEnum
from typing import Annotated

import typer


class PrecisionChoice(StrEnum):
    fp32 = "fp32"
    tf32 = "tf32"
    fp16 = "fp16"


class LayoutChoice(StrEnum):
    NCHW = "NCHW"
    NHWC = "NHWC"


DeviceOption = Annotated[str, typer.Option(help="auto, cpu, gpu, part of a name, or an index.")]
PrecisionOption = Annotated[PrecisionChoice, typer.Option(help="The lowest precision allowed inside a layer.")]
SizeOption = Annotated[int, typer.Option(min=1, help="Size of a model's free axes after the batch.")]
