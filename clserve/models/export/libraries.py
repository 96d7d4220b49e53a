"""Builds a model with transformers or timm, and exports it. It runs as a program: `SOURCE_FOLDER RESULT_FOLDER`."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from clserve.errors import UnsupportedModel
from clserve.models.defaults.text import max_positions
from clserve.models.export.cache import ERROR, LABELS
from clserve.models.export.exporters import Attempt, Exportable, Probe, Tensors, capture, export, summary, trace

_BY_HAND = "Load it yourself, and pass the module and an example to clserve.load"
_IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
_LONGEST_PROBE = 300  # past the windows of models whose attention is local


def export_folder(source: Path, result: Path) -> str | None:
    """Says why it failed."""
    config = json.loads((source / "config.json").read_bytes())
    torch.manual_seed(0)
    try:
        built = _timm_model(source, result) if "architecture" in config else _transformers_model(source, config)
        export(*built, result)
    except Exception as error:  # the libraries raise errors of many types
        return summary(error) + ("" if isinstance(error, UnsupportedModel | ImportError | OSError) else f". {_BY_HAND}")
    return None


def _timm_model(source: Path, result: Path) -> tuple[Exportable, list[Attempt]]:
    import timm.data

    module = timm.create_model(f"local-dir:{source}", pretrained=True, exportable=True)
    if subset := timm.data.infer_imagenet_subset(module):
        (result / LABELS).write_text(json.dumps(timm.data.ImageNetInfo(subset).label_descriptions()))
    output = "logits" if module.num_classes else "pooler_output"  # as transformers names them
    shape = timm.data.resolve_model_data_config(module)["input_size"]
    return _image_model(module, lambda inputs: {output: module(inputs["pixel_values"])}, *shape)


def _transformers_model(source: Path, given: dict[str, Any]) -> tuple[Exportable, list[Attempt]]:
    import transformers

    name = (given.get("architectures") or ["AutoModel"])[0]
    model_class = getattr(transformers, name, None)
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    if not (is_model or name == "AutoModel") or given.get("model_type") not in transformers.CONFIG_MAPPING:
        lack = f"transformers {transformers.__version__} has no {name} of the type {given.get('model_type')}"
        raise UnsupportedModel(f"{lack}, and a repository's own code is never run. {_BY_HAND}")
    options = {"use_safetensors": True, "trust_remote_code": False, "dtype": torch.float32, "output_loading_info": True}
    module, report = model_class.from_pretrained(source, **options)  # type: ignore[union-attr]
    # transformers gives random values to the weights that are missing.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UnsupportedModel(f"its weights lack {missing[0]}, which {type(module).__name__} needs")
    config, parameters = module.config, inspect.signature(module.forward).parameters
    settings = {"use_cache": False} if "use_cache" in parameters else {}
    # A base model such as BERT is published with the head that it was trained with, and is mostly wanted without.
    if keeps_states := name.endswith("ForMaskedLM"):
        settings["output_hidden_states"] = True

    def call(inputs: Tensors) -> Tensors:
        result = module(**inputs, **settings, return_dict=True)
        outputs = {key: y for key, y in result.items() if torch.is_tensor(y)}
        if keeps_states:
            return {"logits": result.logits, "last_hidden_state": result.hidden_states[-1]}
        if "logits" in outputs:  # a head's results, without the states that lead to them
            return {key: y for key, y in outputs.items() if key == "logits" or key.startswith("pred_")}
        return {key: y for key, y in outputs.items() if key != "pooler_output" or not report["missing_keys"]}

    def embed_images(inputs: Tensors) -> Tensors:
        features = module.get_image_features(**inputs, return_dict=True).pooler_output
        return {"image_embeds": features / features.norm(dim=-1, keepdim=True)}

    has_two_towers = hasattr(module, "get_image_features") and hasattr(module, "get_text_features")
    if (has_two_towers or module.main_input_name == "pixel_values") and "decoder_input_ids" not in parameters:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        height, width = (size, size) if isinstance(size, int) else size
        channels = getattr(vision, "num_channels", 3)
        return _image_model(module, embed_images if has_two_towers else call, channels, height, width)
    if module.main_input_name == "input_ids" and "pixel_values" not in parameters:
        has_types = "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1
        return _text_model(module, call, has_types, max_positions(config.to_dict()) or _LONGEST_PROBE)
    raise UnsupportedModel(f"{type(module).__name__} takes more than images alone or text alone. {_BY_HAND}")


def _image_model(
    module: Any, call: Callable[[Tensors], Tensors], channels: int, height: int, width: int
) -> tuple[Exportable, list[Attempt]]:
    exportable = Exportable(module, call, ["pixel_values"])

    def probe(rows: int, height: int, width: int) -> Probe:
        return exportable.probe({"pixel_values": torch.randn(rows, channels, height, width)})

    attempts = []
    with contextlib.suppress(Exception):  # the model takes only its own size
        probes = [probe(2, 224, 256), probe(1, 301, 267), probe(3, 96, 160)]
        attempts += [Attempt(exporter, {"pixel_values": _IMAGE_AXES}, probes) for exporter in (trace, capture)]
    probes = [probe(2, height, width), probe(1, height, width)]
    return exportable, attempts + [Attempt(each, {"pixel_values": {0: "batch"}}, probes) for each in (trace, capture)]


def _text_model(
    module: Any, call: Callable[[Tensors], Tensors], has_types: bool, longest: int
) -> tuple[Exportable, list[Attempt]]:
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    exportable = Exportable(module, call, names)

    def probe(rows: int, length: int) -> Probe:
        # With padding, since a model may leave out a mask that hides nothing.
        mask = (torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]).long()
        ids = torch.randint(module.get_input_embeddings().weight.shape[0], (rows, length))
        return exportable.probe(dict(zip(names, (ids, mask, torch.randint(2, (rows, length))), strict=False)))

    probes = [probe(2, min(9, longest)), probe(3, min(longest, _LONGEST_PROBE)), probe(1, 4)]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    return exportable, [Attempt(exporter, axes, probes) for exporter in (trace, capture)]


if __name__ == "__main__":
    source, result = map(Path, sys.argv[1:])
    if failure := export_folder(source, result):
        (result / ERROR).write_text(failure, "utf-8")
