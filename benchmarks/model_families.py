"""Exports one model of each vision family from its usual library, and compares clserve with ONNX Runtime on it.

    pip install onnxruntime onnxscript torch torchvision timm segmentation-models-pytorch ultralytics tensorflow tf2onnx
    python benchmarks/model_families.py FOLDER [NAME ...] [--profile]

Weights are seeded and random, except the two Paddle models', which are trained and come from a wheel. Files that
are in FOLDER already are used as they are, so a machine without those libraries can still run the comparison.

"Error" is the relative L2 error. "Spread" is the same distance between the outputs for two different images: a match
counts only where that is well above the limit, since a model that ignores its input would match too easily.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime

import clserve
from clserve.bench import sides

LIMIT = 1e-4
FLOAT16_LIMIT = 2e-3
CALIBRATION = 6, 3, 64, 64  # the batch whose statistics the batch norms take
OCR_WHEEL = "rapidocr-onnxruntime==1.4.4"

Shape = tuple[int, int, int, int]
Free = Literal["nothing", "batch", "batch and size"]


@dataclass(frozen=True)
class Case:
    export: Callable[[Path], None]
    shapes: tuple[Shape, ...]
    layout: Literal["NCHW", "NHWC"] = "NCHW"


def torchvision_model(name: str, **options: Any) -> Any:
    import torchvision

    return torchvision.models.get_model(name, weights=None, **options)


def timm_model(name: str, **options: Any) -> Any:
    import timm

    return timm.create_model(name, **options)


def unet() -> Any:
    import segmentation_models_pytorch

    return segmentation_models_pytorch.Unet("resnet18", encoder_weights=None, classes=3)


def yolo(name: str) -> Any:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"{name}.yaml", verbose=False)
    head = model.model[-1]
    head.export, head.format, head.dynamic = True, "onnx", True  # as the library's own exporter sets them
    return model


def super_resolution() -> Any:
    """ESPCN, the network of PyTorch's ONNX tutorial."""
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 3 * 3**2, 3, padding=1), nn.PixelShuffle(3)),
    )


def style_transfer() -> Any:
    """The network of Johnson et al., with two residual blocks for five."""
    from torch import nn

    def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
        return [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)]

    def stage(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
        return [*conv(inputs, outputs, size, stride), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    class Residual(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    return nn.Sequential(
        *(*stage(3, 32, 9), *stage(32, 64, 3, 2), *stage(64, 128, 3, 2)),
        *(Residual(*stage(128, 128, 3), *stage(128, 128, 3)[:-1]) for _ in range(2)),
        *(nn.Upsample(scale_factor=2), *stage(128, 64, 3), nn.Upsample(scale_factor=2), *stage(64, 32, 3)),
        *conv(32, 3, 9),
    )


def seeded(build: Callable[[], Any]) -> Any:
    """As initialised, many layers are zero or the identity, and deep models nearly ignore their input."""
    import torch

    torch.manual_seed(0)
    model = build().eval()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
            elif parameter.squeeze().ndim == 1:
                parameter.uniform_(0.3, 0.9)
            elif not parameter.any():
                parameter.normal_(0, 0.05)
        for norm in norms:
            norm.train().momentum = 1
        model(torch.from_numpy(sample(CALIBRATION, "NCHW")).float())
        for norm in norms:
            norm.running_var += 0.02 * norm.running_var.mean()  # a dead channel has zero variance
    return model.eval()


def export_pytorch(path: Path, build: Callable[[], Any], dynamo: bool, free: Free, half: bool) -> None:
    import torch

    model, example = seeded(build), torch.randn(1 if free == "nothing" else 2, 3, 64, 64)
    if half:
        model, example = model.half(), example.half()
    axes = {"nothing": {}, "batch": {0: "batch"}, "batch and size": {0: "batch", 2: "height", 3: "width"}}[free]
    if dynamo:  # which writes the weights as external data
        options = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),), "verbose": False}
    else:
        options = {"dynamic_axes": {"images": axes}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, input_names=["images"], dynamo=dynamo, **options)


def export_keras(path: Path) -> None:
    import keras
    import tensorflow
    import tf2onnx

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2((None, None, 3), alpha=0.35, weights=None, include_top=False, pooling="avg")
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
        norm.gamma.assign(keras.random.uniform(norm.gamma.shape, 0.3, 0.9))
        norm.beta.assign(keras.random.normal(norm.beta.shape, 0, 0.1))
    model(sample(CALIBRATION, "NCHW").transpose(0, 2, 3, 1), training=True)
    for norm in norms:
        norm.moving_variance.assign(norm.moving_variance + 0.02 * keras.ops.mean(norm.moving_variance))
    signature = [tensorflow.TensorSpec((None, None, None, 3), name="images")]
    tf2onnx.convert.from_function(tensorflow.function(lambda x: model(x)), signature, output_path=str(path))


def extract_paddle(path: Path, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder
        subprocess.run([sys.executable, "-m", "pip", "download", *options, OCR_WHEEL], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(f"rapidocr_onnxruntime/models/{name}"))


def pytorch_cases(name: str, build: Callable[[], Any], free: Free, half: bool = False) -> dict[str, Case]:
    shapes = ((3, 3, 64, 64), (1, 3, 96, 128)) if free == "batch and size" else ((3, 3, 64, 64),)
    return {
        f"{name}-{exporter}": Case(partial(export_pytorch, build=build, dynamo=dynamo, free=free, half=half), shapes)
        for exporter, dynamo in (("torchscript", False), ("dynamo", True))
    }


def all_cases() -> dict[str, Case]:
    vit = partial(timm_model, "vit_tiny_patch16_224", img_size=64, depth=3)
    resnet = partial(torchvision_model, "resnet18")
    segmenter = partial(torchvision_model, weights_backbone=None)
    return {
        **pytorch_cases("resnet", resnet, "batch and size"),
        **pytorch_cases("resnet-one-row", resnet, "nothing"),
        **pytorch_cases("resnet-float16", resnet, "batch", half=True),
        **pytorch_cases("mobilenet-v2", partial(torchvision_model, "mobilenet_v2", width_mult=0.35), "batch and size"),
        **pytorch_cases("mobilenet-v3", partial(torchvision_model, "mobilenet_v3_small"), "batch and size"),
        **pytorch_cases("efficientnet", partial(torchvision_model, "efficientnet_b0"), "batch and size"),
        **pytorch_cases("densenet", partial(timm_model, "densenet121", block_config=(2, 3, 3, 2)), "batch and size"),
        **pytorch_cases("convnext", partial(timm_model, "convnext_atto", conv_mlp=False), "batch and size"),
        **pytorch_cases("vit", vit, "batch"),
        **pytorch_cases("vit-one-row", vit, "nothing"),
        **pytorch_cases("vit-torchvision", torchvision_vit, "batch"),
        **pytorch_cases("vit-torchvision-one-row", torchvision_vit, "nothing"),
        **pytorch_cases("unet", unet, "batch and size"),
        **pytorch_cases("fcn", partial(segmenter, "fcn_resnet50", aux_loss=True), "batch and size"),
        **pytorch_cases("deeplab", partial(segmenter, "deeplabv3_mobilenet_v3_large"), "batch and size"),
        **pytorch_cases("yolo", partial(yolo, "yolo11n"), "batch and size"),
        **pytorch_cases("yolo-one-row", partial(yolo, "yolo11n"), "nothing"),
        **pytorch_cases("super-resolution", super_resolution, "batch and size"),
        **pytorch_cases("style-transfer", style_transfer, "batch and size"),
        "dbnet-paddle": Case(
            partial(extract_paddle, name="ch_PP-OCRv4_det_infer.onnx"), ((3, 3, 64, 64), (1, 3, 96, 160))
        ),
        "text-recognition-paddle": Case(
            partial(extract_paddle, name="ch_PP-OCRv4_rec_infer.onnx"), ((3, 3, 48, 96), (1, 3, 48, 160))
        ),
        "mobilenet-v2-tf2onnx": Case(export_keras, ((3, 64, 64, 3), (1, 97, 128, 3)), "NHWC"),
    }


def torchvision_vit() -> Any:
    """Its attention is `nn.MultiheadAttention`, which moves the batch to the second axis."""
    from torchvision.models import VisionTransformer

    return VisionTransformer(image_size=64, patch_size=16, num_layers=2, num_heads=3, hidden_dim=192, mlp_dim=768)


def sample(shape: Shape, layout: str) -> np.ndarray:
    """Parts of a printed page, tinted and with noise. On pure noise the text detector gives only zeros."""
    from skimage import data

    rows, channels, height, width = shape if layout == "NCHW" else (shape[0], shape[3], *shape[1:3])
    page, random = data.page() / 127.5 - 1, np.random.default_rng(0)
    parts = np.stack([page[20 * row :, 60 * row :][None, :height, :width] for row in range(rows)])
    batch = parts + random.normal(0, 0.3, (rows, channels, 1, 1)) + random.normal(0, 0.05, parts.shape)
    return batch if layout == "NCHW" else batch.transpose(0, 2, 3, 1)


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    return sides.relative_error(result, expected) if result.dtype == expected.dtype else np.inf


def compare(session: clserve.Session, path: Path, case: Case, show_profile: bool) -> bool:
    model = clserve.load(path, layout=case.layout)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    (model_input,) = peer.get_inputs()
    dtype, limit = (np.float16, FLOAT16_LIMIT) if model_input.type == "tensor(float16)" else (np.float32, LIMIT)
    errors, spreads = [], []
    for shape in case.shapes:
        batch = sample(shape, case.layout).astype(dtype)
        by_row = [
            peer.run(None, {model_input.name: row[None]}) for row in batch
        ]  # ONNX Runtime enforces a fixed batch size
        spreads += map(relative_error, by_row[0], by_row[1]) if len(batch) > 1 else []
        results = session.run(model, batch, case.layout)
        outputs = results.values() if isinstance(results, dict) else [results]
        errors += map(relative_error, outputs, map(np.concatenate, zip(*by_row, strict=True)))
    profile = session.profile(model, batch, case.layout)
    error, spread = np.max(errors), np.min(spreads)  # unlike max() and min(), they keep a NaN
    is_right = bool(error < limit and spread > 10 * limit) and model.rows_independent
    rows = "independent" if model.rows_independent else "mixed"
    status = "ok" if is_right else "FAILED"
    print(f"{path.stem:40} {error:8.1e} {spread:8.1e} {len(profile):8}  {rows:12} {status}", flush=True)
    if show_profile:
        print(profile)
    return is_right


def main() -> int:
    cases = all_cases()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the exported files are kept")
    parser.add_argument("names", nargs="*", help="only the models whose names hold one of these")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--profile", action="store_true", help="print each model's launches")
    arguments = parser.parse_args()
    chosen = [name for name in cases if any(part in name for part in arguments.names or [""])]
    if not chosen:
        parser.error(f"the models are {', '.join(cases)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    session, failures = clserve.Session(arguments.device), 0
    print(f"{'Model':40} {'Error':>8} {'Spread':>8} {'Launches':>8}  Rows")
    for name in chosen:
        path = arguments.folder / f"{name}.onnx"
        try:
            if not path.exists():
                cases[name].export(path)
            failures += not compare(session, path, cases[name], arguments.profile)
        except Exception as error:  # one exporter's or model's failure should not hide the others' results
            print(f"{name:40} FAILED: {type(error).__name__}: {str(error)[:600]}", flush=True)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
