"""MobileNetV2 (Sandler et al., 2018) as a PyTorch module."""

from __future__ import annotations

import torch
from torch import nn

# Expansion, output channels, repeats, first stride: table 2 of the paper.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class ConvUnit(nn.Module):
    """Convolution, batch normalisation and, unless it is linear, ReLU6."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1, linear: bool = False
    ) -> None:
        super().__init__()
        # Strided layers pad only below and to the right, as Google's released models do.
        self.pads_first = stride == 2
        self.linear = linear
        padding = 0 if self.pads_first else size // 2
        self.conv = nn.Conv2d(inputs, outputs, size, stride, padding, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.pads_first:
            x = nn.functional.pad(x, (0, 1, 0, 1))
        x = self.norm(self.conv(x))
        return x if self.linear else nn.functional.relu6(x, inplace=True)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = ConvUnit(inputs, wide) if expansion > 1 else None
        self.depthwise = ConvUnit(wide, wide, size=3, stride=stride, groups=wide)
        self.project = ConvUnit(wide, outputs, linear=True)
        self.residual = stride == 1 and inputs == outputs
        if self.residual:
            # Starting as the identity makes a short training run converge sooner.
            nn.init.zeros_(self.project.norm.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.project(self.depthwise(self.expand(x) if self.expand else x))
        return x + y if self.residual else y


class MobileNetV2(nn.Module):
    def __init__(self, classes: int, width: float = 1) -> None:
        """`width` scales the channels, to multiples of 8. As in the paper, the last layer keeps its 1280."""
        super().__init__()
        blocks, channels = [], _scaled(32, width)
        self.stem = ConvUnit(3, channels, size=3, stride=2)
        for expansion, full, repeats, stride in STAGES:
            outputs = _scaled(full, width)
            for repeat in range(repeats):
                blocks.append(InvertedResidual(channels, outputs, expansion, stride if repeat == 0 else 1))
                channels = outputs
        self.blocks = nn.Sequential(*blocks)
        self.head = ConvUnit(channels, 1280)
        self.dropout = nn.Dropout(0.1)
        self.classifier = nn.Linear(1280, classes)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.head(self.blocks(self.stem(image))).mean((2, 3))
        return self.classifier(self.dropout(features))


def _scaled(channels: int, width: float) -> int:
    return 8 * max(1, int(channels * width / 8 + 0.5))
