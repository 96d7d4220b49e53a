"""Which of a job's options contradict each other, and which mean nothing without another."""

from typing import TYPE_CHECKING

from clserve.errors import InputError

if TYPE_CHECKING:
    from clserve.jobs.spec import JobSpec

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


def is_set(spec: "JobSpec", name: str) -> bool:
    return bool(getattr(spec, name) != type(spec).model_fields[name].default)


def check_conflicts(spec: "JobSpec") -> None:
    for name, others, why in _EXCLUDED:
        for other in others:
            if is_set(spec, name) and is_set(spec, other):
                raise InputError(f"{name} and {other} do not go together, since {why}. Give one of them")
    if spec.argmax and spec.images == "jpg":
        raise InputError("JPEG would blur argmax's class numbers. Write the images as png")
    if spec.tile and spec.tile <= 2 * spec.overlap:
        raise InputError(f"a tile includes its overlap on both sides, so it must be over {2 * spec.overlap}")


def check_complete(spec: "JobSpec") -> None:
    """For a spec that has its repository's defaults, which may give what is needed."""
    for name, needed, message in _NEEDED:
        if is_set(spec, name) and not any(is_set(spec, other) for other in needed):
            raise InputError(message)
    if is_set(spec, "iou") and spec.detect != "yolo":
        raise InputError("--iou is for --detect yolo")
