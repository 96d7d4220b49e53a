"""Fills a job's spec with those of its repository's defaults that apply to it."""

import os

from clserve.errors import InputError
from clserve.jobs.planning.model import LoadedModel
from clserve.jobs.spec import JobSpec
from clserve.models.defaults import Refusal
from clserve.models.defaults.text import TOKENIZER
from clserve.models.loading import open_repository
from clserve.ops.frozen import given_fields
from clserve.specs.arguments import validated
from clserve.specs.problems import at

_GEOMETRY = {"resize", "crop", "crop_offset", "max_side"}
_IMAGES = _GEOMETRY | {"interpolation", "mean", "std"}
_TEXT = {"tokenizer", "max_length"}
_EMBEDDING = {"pooling", "normalize"}


def with_defaults(spec: JobSpec, model: LoadedModel, holds: str | None = None) -> JobSpec:
    """`spec` is the user's own. `holds` is what the inputs are, after any `--preprocess`, once that is known.

    The result's `tokenizer` is the path of a file.
    """
    given = given_fields(spec)
    defaults = {name: model.defaults[name] for name in model.defaults.keys() - given - _unused(spec, model, holds)}
    for name, value in sorted(defaults.items()):
        if not isinstance(value, Refusal):
            continue
        is_input = name in _IMAGES | _TEXT
        if (is_input and spec.preprocess) or (name in _IMAGES and holds is None):
            del defaults[name]
        else:
            step, hook = ("preprocessing", "--preprocess") if is_input else ("postprocessing", "--postprocess")
            raise InputError(
                f"clserve cannot reproduce the {step} of {spec.model}: {value.reason}. "
                f"Do that step in a function, with {hook}, or choose --{name} yourself"
            )
    if spec.tokenizer:
        given["tokenizer"] = _tokenizer_file(spec.tokenizer, model.commit if spec.tokenizer == spec.model else None)
    with at(f"with the defaults of {spec.model}"):
        return validated(JobSpec, defaults | given) if defaults or spec.tokenizer else spec


def _unused(spec: JobSpec, model: LoadedModel, holds: str | None) -> set[str]:
    unused = set[str]()
    if holds not in (None, "images"):
        unused |= _IMAGES
    if holds not in (None, "text") or _turns_off(spec, "tokenizer"):
        unused |= _TEXT
    if spec.letterbox or spec.tile:
        unused |= _GEOMETRY | ({"interpolation"} if spec.tile else set())
    if isinstance(spec.resize, tuple) or _turns_off(spec, "resize"):
        unused.add("max_side")
    if _turns_off(spec, "crop"):
        unused.add("crop_offset")

    # These ask for the model's own outputs.
    named = set(spec.outputs or ()) - {"embedding"}
    is_raw = named or spec.postprocess or spec.top_k or spec.softmax or spec.argmax or spec.images
    if (is_raw and not spec.pooling) or _turns_off(spec, "pooling"):
        unused |= _EMBEDDING
    if (is_raw and "threshold" not in spec.model_fields_set) or _turns_off(spec, "detect"):
        unused.add("detect")
    if not (spec.top_k or spec.detect or "detect" in model.defaults.keys() - unused):
        unused.add("labels")
    return unused


def _turns_off(spec: JobSpec, name: str) -> bool:
    return name in spec.model_fields_set and getattr(spec, name) is None


def _tokenizer_file(tokenizer: str, commit: str | None) -> str:
    if (repository := open_repository(tokenizer, commit)) is None:
        return tokenizer
    return os.fspath(repository.path(repository.chosen_file or TOKENIZER))
