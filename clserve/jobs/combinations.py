"""Which of a job's options contradict each other, and which mean nothing without another."""

from collections.abc import Mapping
from typing import Any

from clserve.errors import InputError

# An option, the others that it rules out, and why.
_EXCLUDED = (
    ("top_k", ("images",), "one is for a classifier, and the other for an image-to-image model"),
    ("letterbox", ("resize", "crop", "max_side"), "letterbox sets an image's size by itself"),
    ("argmax", ("top_k",), "argmax leaves no scores"),
    ("pooling", ("images",), "pooling leaves one vector"),
    ("detect", ("top_k", "images", "softmax", "normalize", "pooling", "argmax", "tile"), "detect reads raw outputs"),
    ("tile", ("top_k", "pooling", "tokenizer"), "tiles are for an image-to-image model"),
    ("postprocess", ("top_k", "images"), "the function's columns replace all others"),
    ("fixed_size", ("postprocess", "images"), "the model's outputs are then not written as lists"),
)
# An option, the options of which it needs one, and the message.
_NEEDED = (
    ("labels", ("detect", "top_k"), "labels name the classes of detect or of top_k, which is not given"),
    ("overlap", ("tile",), "overlap is the context around each tile, and tile is not given"),
    ("threshold", ("detect",), "--threshold is for --detect, which is not given"),
    ("crop_offset", ("crop",), "--crop-offset is for --crop, which is not given"),
    ("max_length", ("tokenizer",), "--max-length is for --tokenizer, which is not given"),
)


def check_conflicts(options: Mapping[str, Any]) -> None:
    """`options` are a spec's fields that are not at their defaults."""
    for name, others, why in _EXCLUDED:
        for other in others:
            if name in options and other in options:
                raise InputError(f"{name} and {other} do not go together, since {why}. Give one of them")
    if "argmax" in options and options.get("images") == "jpg":
        raise InputError("JPEG would blur argmax's class numbers. Write the images as png")
    if "tile" in options and options["tile"] <= (context := 2 * options.get("overlap", 0)):
        raise InputError(f"a tile includes its overlap on both sides, so it must be over {context}")


def check_complete(options: Mapping[str, Any]) -> None:
    """For a spec that has its repository's defaults, which may give what is needed."""
    for name, needed, message in _NEEDED:
        if name in options and options.keys().isdisjoint(needed):
            raise InputError(message)
    if "iou" in options and options.get("detect") != "yolo":
        raise InputError("--iou is for --detect yolo")
