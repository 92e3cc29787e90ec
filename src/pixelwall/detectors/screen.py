"""The screen: a small convolutional net on raw pixels, cheap enough to run over a whole large picture.

It picks the windows that the backbone looks at, clears plainly clean ones, and has a vote on patches.
"""

import math
from itertools import pairwise
from typing import cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Part
from pixelwall.models import int8

_STEP, _ZERO = 1 / 64, 128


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

    def forward(self, levels: Tensor) -> Tensor:
        """Logits [batch, kinds, height / cell, width / cell] of grey levels [batch, 3, height, width]."""
        features = self.features(levels)
        for convolution in self.convolutions:
            features = convolution(features).relu_()
        return self.head(features)

    def features(self, levels: Tensor) -> Tensor:
        """All 256 levels are exact in bfloat16 on this scale, as they are not in [0, 1]."""
        return levels.to(self.head.weight.dtype, memory_format=torch.channels_last) * _STEP - _ZERO * _STEP


class Int8Screen:
    """What a screen computes on whole grey levels, in less than half the time."""

    def __init__(self, screen: Screen) -> None:
        self.cell = screen.cell
        self._layers: list[int8.Convolution] = []
        features = screen.features(255 * int8.range_pictures(64))
        grid = int8.Grid(torch.tensor(_STEP), torch.tensor(_ZERO))
        for depth, convolution in enumerate(cast(list[nn.Conv2d], screen.convolutions)):
            features = convolution(features).relu_()
            # These pictures take the first layers to their limits, and faint detail needs fine steps.
            low, high = features.float().aminmax()
            source, grid = grid, int8.Grid.above(low, high, 1 if depth < 2 else 2)
            self._layers.append(int8.Convolution(convolution, source, grid))
        self._layers.append(int8.Convolution(screen.head, grid, torch.float32))

    def __call__(self, levels: Tensor) -> Tensor:
        if levels.is_floating_point():
            levels = levels.round().byte()
        for layer in self._layers:
            levels = layer(levels)
        return levels
