"""The transformers that the benchmarks run, with seeded weights. PyTorch is imported lazily."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

SMALL = {"hidden_size": 384, "intermediate_size": 1536}
# The class in transformers, its configuration, and the batch's shape on a GPU.
MODELS = {
    "ViT-B/16": ("ViTModel", {}, (128, 3, 224, 224)),
    "CLIP ViT-B/32": ("CLIPVisionModel", {}, (256, 3, 224, 224)),
    "DINOv2-small": ("Dinov2Model", {"hidden_size": 384, "num_attention_heads": 6}, (64, 3, 224, 224)),
    "BERT-base": ("BertModel", {}, (128, 256)),
    "MiniLM": ("BertModel", {**SMALL, "num_hidden_layers": 6}, (256, 128)),
    "Swin-T": ("SwinModel", {}, (128, 3, 224, 224)),
    "Swin-T, eager": ("SwinModel", {"attn_implementation": "eager"}, (128, 3, 224, 224)),
    "ConvNeXt-T": ("ConvNextModel", {"layer_scale_init_value": 0.5}, (128, 3, 224, 224)),
}


def pooled(name: str) -> Any:
    import torch
    import transformers

    class Pooled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            model_class = getattr(transformers, MODELS[name][0])
            self.model = model_class(model_class.config_class(**MODELS[name][1]))

        def forward(self, x: Any, mask: Any = None) -> Any:
            return self.model(x, **{} if mask is None else {"attention_mask": mask}).pooler_output

    torch.manual_seed(0)
    return Pooled().eval().requires_grad_(False)


def random_batch(shape: tuple[int, ...], dtype: type) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    if len(shape) == 2:
        return {"x": random.integers(0, 30000, shape), "mask": np.ones(shape, np.int64)}
    return {"x": random.standard_normal(shape, np.float32).astype(dtype)}


def export(module: Any, batch: dict[str, np.ndarray], path: Path) -> Path:
    import torch

    example = tuple(torch.from_numpy(x[:2].astype(np.float32 if x.ndim == 4 else x.dtype)) for x in batch.values())
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "batch"} for name in batch}
        torch.onnx.export(module, example, path, dynamo=False, input_names=list(batch), dynamic_axes=axes)
    return path
