"""Fills a job's spec with those of its repository's defaults that apply to it."""

import logging

from clserve.errors import InputError
from clserve.jobs.planning.model import LoadedModel
from clserve.jobs.spec import JobSpec
from clserve.models.defaults import Defaults, Refusal
from clserve.models.defaults.tokenizer import TOKENIZER, UnusableTokenizer, tokenizer_file
from clserve.models.loading import open_repository
from clserve.ops.frozen import given_fields
from clserve.specs.arguments import validated
from clserve.specs.problems import at

logger = logging.getLogger(__name__)

_RESIZING = {"resize", "max_side", "interpolation"}
_GEOMETRY = {"resize", "max_side", "crop", "crop_offset"}
_IMAGES = _RESIZING | _GEOMETRY | {"mean", "std"}
_TEXT = {"tokenizer", "max_length", "preprocess"}
_EMBEDDING = {"pooling", "normalize"}


def for_listing(spec: JobSpec, model: LoadedModel) -> JobSpec:
    """Of the defaults, a source needs only to know whether its strings are text."""
    is_text = "tokenizer" in model.defaults and spec.tokenizer is None
    return spec.model_copy(update={"tokenizer": _name(spec)}) if is_text else spec


def with_defaults(spec: JobSpec, model: LoadedModel, kind: str) -> JobSpec:
    """`spec` is the user's own, and `kind` is what the inputs are after any `--preprocess`.

    A repository as the `tokenizer` becomes the path of its file.
    """
    given = {name: value for name, value in given_fields(spec).items() if value is not None}
    if spec.tokenizer:
        given["tokenizer"] = _tokenizer_path(spec.tokenizer, model.commit if spec.tokenizer == spec.model else None)
    wanted = model.defaults.keys() - given - _unused(spec, model, kind)
    defaults = _reproducible(spec, {name: model.defaults[name] for name in sorted(wanted)})
    if not defaults and not spec.tokenizer:
        return spec
    with at(f"with the defaults of {_name(spec)}"):
        filled = validated(JobSpec, defaults | given)
    _warn_of_padding(spec, filled)
    return filled


def _warn_of_padding(own: JobSpec, filled: JobSpec) -> None:
    """The user may not know that the repository supplies the other size."""
    if not (filled.resize and filled.crop) or bool(own.resize) == bool(own.crop):
        return
    resize, crop = ((size, size) if isinstance(size, int) else size for size in (filled.resize, filled.crop))
    if crop[0] > resize[0] or crop[1] > resize[1]:
        logger.warning(
            "The crop of %dx%d may be larger than a resized image, which is then padded with black. Give --%s too.",
            *crop,
            "crop" if own.resize else "resize",
        )


def _name(spec: JobSpec) -> str:
    return spec.model if isinstance(spec.model, str) else spec.model.label


def _tokenizer_path(tokenizer: str, commit: str | None) -> str:
    if (repository := open_repository(tokenizer, commit)) is None:
        return tokenizer
    try:
        return str(tokenizer_file(repository, repository.chosen_file or TOKENIZER))
    except UnusableTokenizer as error:
        raise InputError(f"the tokenizer {tokenizer} cannot be read: {error}. Name a {TOKENIZER} itself") from None


def _reproducible(spec: JobSpec, defaults: Defaults) -> Defaults:
    """Leaves to a hook the steps that clserve cannot do, and refuses the job if there is no hook for them."""
    for has_hook, fields in ((spec.preprocess, _RESIZING), (spec.postprocess, _EMBEDDING)):
        if has_hook and any(isinstance(defaults.get(name), Refusal) for name in fields):
            defaults = {name: value for name, value in defaults.items() if name not in fields}
    # The first names the cause of the others.
    for name in sorted(defaults, key=lambda name: name != "resize"):
        if isinstance(refusal := defaults[name], Refusal):
            step = "preprocess" if name in _IMAGES | _TEXT else "postprocess"
            function = "a function that returns an array" if spec.preprocess and name in _IMAGES else "a function"
            raise InputError(
                f"clserve cannot reproduce the {step}ing of {_name(spec)}: {refusal.reason}. "
                f"Do that step with --{step} and {function}" + f", or give --{name} yourself" * (name != step)
            )
    return defaults


def _unused(spec: JobSpec, model: LoadedModel, kind: str) -> set[str]:
    unused = set[str]()
    if kind != "images":
        unused |= _IMAGES
    if kind != "text":
        unused |= _TEXT
    if spec.letterbox or spec.tile:
        unused |= _GEOMETRY | ({"interpolation"} if spec.tile else set())
    if isinstance(spec.resize, tuple):
        unused.add("max_side")
    if spec.postprocess or spec.images:
        unused.add("fixed_size")

    # These ask for the model's own outputs.
    is_raw = set(spec.outputs or ()) - {"embedding"} or spec.top_k or spec.softmax or spec.argmax or spec.images
    if is_raw and not spec.pooling:
        unused |= _EMBEDDING
    if (is_raw or spec.postprocess) and "threshold" not in spec.model_fields_set:
        unused.add("detect")
    if not (spec.top_k or spec.detect or "detect" in model.defaults.keys() - unused):
        unused.add("labels")
    return unused
