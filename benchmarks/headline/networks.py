"""The networks that are timed, as PyTorch modules and as ONNX files. Speed does not depend on training."""

import warnings
from pathlib import Path

import torch
import torchvision
from torch import nn


class UNet(nn.Module):
    """Ronneberger's, from 64 to 1,024 channels, with the padding and batch norm of modern implementations."""

    def __init__(self, first_width: int = 64) -> None:
        super().__init__()
        widths = [first_width << level for level in range(4)]
        self.down = nn.ModuleList(map(self._block, [3, *widths], widths))
        self.bottom = self._block(widths[-1], 2 * widths[-1])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in reversed(widths))
        self.up = nn.ModuleList(self._block(2 * width, width) for width in reversed(widths))
        self.classes = nn.Conv2d(first_width, 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        def layer(channels: int) -> list[nn.Module]:
            return [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

        return nn.Sequential(*layer(inputs), *layer(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.classes(x)


MAKERS = {"ResNet-50": torchvision.models.resnet50, "MobileNetV2": torchvision.models.mobilenet_v2, "U-Net": UNet}


def network(name: str, *arguments: int) -> nn.Module:
    """Seeded weights, with batch norm measured on random images, so that activations have a typical scale."""
    torch.manual_seed(0)
    module = MAKERS[name](*arguments)
    for layer_name, layer in module.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            # Untrained layers amplify rounding unless most ReLUs are active and the residual branches are small.
            nn.init.constant_(layer.weight, 0.2 if layer_name.endswith("bn3") else 1.0)
            nn.init.uniform_(layer.bias, 0.0, 0.0 if layer_name.endswith("bn3") else 1.5)
    with torch.no_grad():
        module(torch.randn(4, 3, 128, 128))
    return module.eval()


def export(module: nn.Module, path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):
        axes = {"x": {0: "batch", 2: "height", 3: "width"}}
        torch.onnx.export(
            module, (torch.randn(1, 3, 64, 64),), path, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
    return path
