"""The defaults that a repository's configuration gives a job. They are read without importing its library."""

from typing import Any

from clserve.errors import SpecError
from clserve.models.defaults.images import processor_defaults, timm_defaults
from clserve.models.defaults.text import text_defaults
from clserve.models.defaults.values import Defaults, Refusal
from clserve.models.repository import Repository

__all__ = ["Defaults", "Refusal", "job_defaults"]

# Their scores are a softmax whose last class is "no object". Other detectors with the same outputs use a sigmoid.
_LIKE_DETR = "detr", "table-transformer", "yolos"
_MAX_CLASSES = 1 << 20
# A model without a head may still have the labels of one.
_EMBEDDINGS = {"last_hidden_state", "pooler_output", "image_embeds", "text_embeds"}


def job_defaults(repository: Repository, inputs: list[str], outputs: list[str]) -> Defaults:
    """For the model that has these inputs and outputs, since a repository may have one for text and one for images."""
    config, defaults = repository.config(), Defaults(fixed_size=True)
    try:
        if "architecture" in config:
            defaults |= timm_defaults(config)
        elif "input_ids" in inputs:
            defaults |= text_defaults(repository, outputs)
        else:
            defaults |= processor_defaults(repository)
        if labels := _labels(config, outputs):
            defaults["labels"] = labels
    except SpecError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SpecError(f"{repository.name}: its configuration is not valid ({error!r})") from error
    if {"logits", "pred_boxes"} <= set(outputs):
        kind = config.get("model_type")
        defaults["detect"] = "detr" if kind in _LIKE_DETR else Refusal(f"{kind} does not score boxes as DETR does")
    return defaults


def _labels(config: dict[str, Any], outputs: list[str]) -> tuple[str, ...] | None:
    names = config.get("label_names") or (set(outputs) - _EMBEDDINGS and config.get("id2label"))
    if not isinstance(names, dict):
        return tuple(map(str, names)) if names else None
    # Classes may be left out, as the unused ones of COCO are.
    count = min(max(map(int, names)) + 1, _MAX_CLASSES)
    return tuple(str(names.get(str(number), f"LABEL_{number}")) for number in range(count))
