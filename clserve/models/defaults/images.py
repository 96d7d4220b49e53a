"""The image preprocessing of transformers' processors, with their Pillow backend, and of timm's configurations."""

import math
from typing import Any

from clserve.models.defaults.values import Defaults, Refusal
from clserve.models.repository import Repository

_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers

# What each processor does where its configuration is silent.
_COMMON = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "default_to_square": True, "resample": 2, **_HALF},
    "DeiT": {"size": 256, "default_to_square": True, "resample": 3, **_HALF, **_CROPPED},
    "CLIP": {"size": 224, "resample": 3, **_OPENAI, **_CROPPED},
    "Siglip": {"size": (224, 224), "resample": 3, **_HALF},
    "Bit": {"size": 224, "resample": 3, **_OPENAI, **_CROPPED},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256, **_HALF},
    "Segformer": {"size": 512, "default_to_square": True, "resample": 2, **_IMAGENET},
    "Detr": {"size": 800, "max_size": 1333, "resample": 2, **_IMAGENET},
}
# For a configuration that does not name its processor.
_BY_MODEL_TYPE = {name.lower(): name for name in _PROCESSORS} | {"table-transformer": "Detr"}
_BY_MODEL_TYPE |= dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit")
_BY_MODEL_TYPE |= dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext")
_BY_MODEL_TYPE |= dict.fromkeys(("ijepa", "swin", "swinv2", "vit_mae", "vit_msn"), "ViT")


def processor_defaults(repository: Repository) -> Defaults:
    nested = repository.config("processor_config.json").get("image_processor")
    given = nested or repository.config("preprocessor_config.json")
    model_type = repository.config().get("model_type")
    if not given:  # which a model of transformers needs, and another ONNX file does not
        return dict.fromkeys(("resize", "mean"), Refusal("it has no preprocessor_config.json")) if model_type else {}
    processor = given.get("image_processor_type") or given.get("feature_extractor_type")
    name = (
        processor.split("ImageProcessor")[0].split("FeatureExtractor")[0]
        if processor
        else _BY_MODEL_TYPE.get(model_type)
    )
    if name not in _PROCESSORS or any("Processor" in key for key in given.get("auto_map", {})):
        refusal = Refusal(f"{processor or f'the processor of {model_type}'} is not one that clserve knows")
        # These still apply to an image that `--preprocess` gives.
        known = _normalization(_COMMON | given) if given.get("image_mean") and given.get("image_std") else {}
        return {"mean": refusal} | known | {"resize": refusal}
    # A null switch is off, and any other null is the processor's default.
    stated = {key: value for key, value in given.items() if value is not None or key.startswith("do_")}
    config = _COMMON | _PROCESSORS[name] | stated
    return _geometry(name, config) | _normalization(config)


def _geometry(name: str, config: dict[str, Any]) -> Defaults:
    defaults = Defaults()
    if config["do_resize"]:
        resample = config["resample"]
        defaults = _resizing(name, config)
        defaults["interpolation"] = _INTERPOLATIONS.get(
            resample, Refusal(f"it resizes with Pillow's filter {resample}")
        )
    if config.get("do_center_crop") and name not in ("Segformer", "Detr"):  # which never crop
        size = config["crop_size"]
        sides = (size["height"], size["width"]) if isinstance(size, dict) else size
        if defaults.setdefault("crop", _compact(sides)) != _compact(sides):
            return defaults | {"resize": Refusal("it crops twice"), "crop": _compact(sides), "crop_offset": "floor"}
    if "crop" in defaults:
        defaults["crop_offset"] = "floor"
    pads = config.get("do_pad", name == "Detr" and config.get("pad_and_return_pixel_mask", True))
    if pads and config.get("pad_size") and name not in ("ConvNext", "Segformer"):  # which never pad
        defaults["resize"] = Refusal("it pads images to a fixed size")
    return defaults


def _resizing(name: str, config: dict[str, Any]) -> Defaults:
    size = (224, 224) if name == "CLIP" and config.get("use_square_size") else config["size"]
    if isinstance(size, int):
        longest = config["max_size"] if name == "Detr" else None
        size = (size, size) if config.get("default_to_square") else {"shortest_edge": size, "longest_edge": longest}
    if not isinstance(size, dict):
        size = dict(zip(("height", "width"), size, strict=True))
    size = {key: value for key, value in size.items() if value}
    if name == "ConvNext":
        if (side := size["shortest_edge"]) >= 384:
            return {"resize": (side, side)}
        return {"resize": int(side / config["crop_pct"]), "crop": side}
    if size.keys() == {"height", "width"}:
        return {"resize": (size["height"], size["width"])}
    if size.keys() == {"shortest_edge"}:
        return {"resize": size["shortest_edge"]}
    if size.keys() == {"shortest_edge", "longest_edge"}:
        return {"resize": size["shortest_edge"], "max_side": size["longest_edge"]}
    return {"resize": Refusal(f"it resizes to {size}")}


def _normalization(config: dict[str, Any]) -> Defaults:
    """`--mean` and `--std` apply to pixels / 255, so any other scale goes into them."""
    scale = 255 * config["rescale_factor"] if config["do_rescale"] else 255
    scale = 1 if math.isclose(scale, 1) else scale
    given = (config["image_mean"], config["image_std"]) if config["do_normalize"] else (0, 1)
    mean, std = (tuple(x / scale for x in (each if isinstance(each, list | tuple) else [each])) for each in given)
    return {"mean": mean if max(mean) <= 1 else Refusal(f"it subtracts {given[0]}, which is past white"), "std": std}


def timm_defaults(config: dict[str, Any]) -> Defaults:
    """As `timm.data.create_transform` does with `resolve_model_data_config`."""
    given = config.get("pretrained_cfg", config)
    _, height, width = given.get("input_size") or (3, 224, 224)
    if (side := (config.get("model_args") or {}).get("img_size")) and given.get("fixed_input_size"):
        height, width = (side, side) if isinstance(side, int) else side
    scaled = tuple(math.floor(side / (given.get("crop_pct") or 0.875)) for side in (height, width))
    mode, interpolation = given.get("crop_mode") or "center", given.get("interpolation") or "bicubic"
    resize: object = scaled if mode == "squash" else scaled[0]
    if mode == "border" or (mode != "squash" and height != width):
        resize = Refusal(f"it has timm's crop mode {mode!r} at {height}x{width}")
    is_known = interpolation in _INTERPOLATIONS.values()
    return {
        "resize": resize,
        "crop": _compact((height, width)),
        "interpolation": interpolation if is_known else Refusal(f"it resizes with {interpolation}"),
        "mean": tuple(given.get("mean") or _IMAGENET["image_mean"]),
        "std": tuple(given.get("std") or _IMAGENET["image_std"]),
    }


def _compact(sides: Any) -> int | tuple[int, int]:
    height, width = (sides, sides) if isinstance(sides, int) else sides
    return height if height == width else (height, width)
