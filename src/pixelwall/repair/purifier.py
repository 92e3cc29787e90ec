"""The learned purifier: a small U-Net that predicts an image's perturbation and takes it away."""

import os
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.errors import UsageError
from pixelwall.models.runtime import fast_dtype
from pixelwall.store.folder import write_atomic

SHIPPED = Path(__file__).with_name("purifier.safetensors")

_WIDTHS = (48, 64, 96, 128)
"""At 1/2, 1/4, 1/8 and 1/16 of the picture's size."""
_BLOCKS = (1, 2, 2)
"""On the way up. The way down and the bottom have one at each size."""
_CELL = 2 ** len(_WIDTHS)
_OUTPUT_SCALE = 16 / 255


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features).relu_())


class Purifier(nn.Module):
    """It has no normalisation or attention, so a tile of a picture is repaired as the whole would be."""

    differentiable: ClassVar[bool] = True

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, _WIDTHS[0], 4, stride=2, padding=1)
        self.down = nn.ModuleList(_Block(width) for width in _WIDTHS[:-1])
        self.shrink = nn.ModuleList(
            nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(_WIDTHS)
        )
        self.bottom = _Block(_WIDTHS[-1])
        self.enlarge = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(_WIDTHS))
        self.up = nn.ModuleList(
            nn.Sequential(*(_Block(width) for _ in range(count)))
            for width, count in zip(_WIDTHS, _BLOCKS, strict=False)
        )
        self.head = nn.Conv2d(_WIDTHS[0], 4 * 3, 3, padding=1)
        nn.init.zeros_(self.head.weight)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def load(cls, path: str | os.PathLike[str] = SHIPPED, device: torch.device | str = "cpu") -> Self:
        purifier = cls()
        try:
            weights = safetensors.torch.load_file(path)
            purifier.load_state_dict(weights)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UsageError(f"{os.fspath(path)!r} is not a file of purifier weights") from error
        if not all(value.isfinite().all() for value in weights.values()):
            raise UsageError(f"{os.fspath(path)!r} is corrupt: it has weights that are not finite")
        return purifier.to(device, fast_dtype(torch.device(device))).eval().requires_grad_(False)

    def save(self, path: Path) -> None:
        weights = {name: value.half().cpu().contiguous() for name, value in self.state_dict().items()}
        write_atomic(path, safetensors.torch.save(weights))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.perturbation(pixels)).clamp(0, 1)

    def perturbation(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[-2:]
        padded = functional.pad(pixels, (0, -width % _CELL, 0, -height % _CELL), mode="replicate")
        # All 256 levels are exact in bfloat16 on this scale, as they are not in [0, 1].
        scaled = (padded * (255 / 64) - 2).to(self.head.weight.dtype, memory_format=torch.channels_last)
        features, skipped = self.stem(scaled), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skipped.append(block(features))
            features = shrink(skipped[-1])
        features = self.bottom(features)
        for enlarge, blocks in zip(reversed(self.enlarge), reversed(self.up), strict=True):
            features = blocks(skipped.pop() + _unfolded(enlarge(features)))
        return _OUTPUT_SCALE * _unfolded(self.head(features))[..., :height, :width].float()


def _unfolded(features: Tensor) -> Tensor:
    """Each cell's channels as a 2 x 2 block. Unlike `pixel_shuffle`, it always keeps channels last."""
    batch, channels, height, width = features.shape
    blocks = features.permute(0, 2, 3, 1).reshape(batch, height, width, 2, 2, channels // 4)
    return blocks.transpose(2, 3).reshape(batch, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)
