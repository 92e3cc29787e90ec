"""EigenShield's projection, on pixel patches or on a VLM's image tokens."""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from pixelwall.detectors.eigenshield import EigenShield
from pixelwall.models.adapter import Adapter
from pixelwall.models.editing import edited_tokens
from pixelwall.models.families import Inputs
from pixelwall.spectral.spectrum import Spectrum

PATCH = 8


def patches_of(pixels: Tensor, side: int) -> Tensor:
    """[batch, patches, 3 * side * side], with the last row and column repeated to fill whole patches."""
    height, width = pixels.shape[-2:]
    padded = functional.pad(pixels, (0, -width % side, 0, -height % side), mode="replicate")
    return (
        padded.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    )


@dataclass(frozen=True)
class PatchShield:
    shield: EigenShield | None = None
    """Without a fitted one, every outlier counts as causal: the threshold is the edge itself."""
    differentiable: ClassVar[bool] = True

    def __call__(self, pixels: Tensor) -> Tensor:
        side = PATCH if self.shield is None else math.isqrt(self.shield.config.width // 3)
        patches, (height, width) = patches_of(pixels, side), pixels.shape[-2:]
        kept = Spectrum.of(patches).projected(1) if self.shield is None else self.shield(patches)
        grid = kept.view(len(pixels), math.ceil(height / side), -1, 3, side, side).permute(0, 3, 1, 4, 2, 5)
        return grid.flatten(4).flatten(2, 3)[..., :height, :width].clamp(0, 1)


@dataclass(frozen=True)
class TokenShield:
    shield: EigenShield

    def attached(
        self, adapter: Adapter, inputs: Inputs, rows: Collection[int]
    ) -> AbstractContextManager[None]:
        return edited_tokens(
            adapter.family, self.shield, [row in rows for row in adapter.family.rows(inputs)]
        )
