"""The screen: a small convolutional net on raw pixels, cheap enough to run over a whole large picture.

It picks the windows that the backbone looks at, and has no part in their scores.
"""

import math
from itertools import pairwise

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Part


class ScreenConfig(Settings):
    channels: tuple[PositiveInt, ...] = (32, 64, 64, 96, 96, 128, 128, 128)
    strides: tuple[PositiveInt, ...] = (2, 2, 1, 2, 1, 2, 1, 1)
    kinds: tuple[str, ...] = ("perturbation",)


class Screen(Part):
    type_name = "screen"
    config_type = ScreenConfig
    config: ScreenConfig

    def __init__(self, config: ScreenConfig) -> None:
        super().__init__()
        self.config = config
        # Strided kernels are even, so that each output cell is centred on the pixels it stands for.
        self.convolutions = nn.ModuleList(
            nn.Conv2d(before, after, kernel_size=stride + 2, stride=stride, padding=1)
            for (before, after), stride in zip(pairwise((3, *config.channels)), config.strides, strict=True)
        )
        self.head = nn.Conv2d(config.channels[-1], len(config.kinds), kernel_size=1)

    @property
    def cell(self) -> int:
        """The side of one output cell, in pixels."""
        return math.prod(self.config.strides)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits [batch, kinds, height / cell, width / cell] of float32 pixels [batch, 3, height, width]."""
        # All 256 levels are exact in bfloat16 on this scale, as they are not in [0, 1].
        features = (pixels * (255 / 64) - 2).to(self.head.weight.dtype, memory_format=torch.channels_last)
        for convolution in self.convolutions:
            features = convolution(features).relu_()
        return self.head(features)
