"""Moves a picture off a vision transformer's patch grid, which an attack on that model is fitted to."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from pixelwall.repair.filters import Jpeg


@dataclass(frozen=True)
class Shift:
    """A move down and to the right, then JPEG. It does nothing against an attacker who expects it."""

    offset: int = 8
    """In pixels: half a patch of 16, and about half a patch of 14."""
    quality: int = 30
    differentiable: ClassVar[bool] = False

    def __call__(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[-2:]
        left, top = min(self.offset, width - 1), min(self.offset, height - 1)
        moved = functional.pad(pixels, (left, 0, top, 0), mode="reflect")[..., :height, :width]
        return Jpeg(self.quality)(moved)
