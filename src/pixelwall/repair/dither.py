"""The default repair: the purifier under noise, and for a faint attack a small bend and a grain too.

Alone, the purifier keeps some of the faint objects that a transfer attack paints. Under noise it trusts
faint detail less. It still keeps half the mid-frequency texture of an attack made on the model itself: the
bend takes that off the model's patch grid, and the grain masks it. Both cost likeness, and do nothing to
a transfer attack, which is made to survive cropping and has to be strong.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.repair.purifier import Purifier

RAMP = 48
"""Within this many pixels of an edge the bend fades to nothing, so no content leaves the picture."""
OFFSET = 6
"""Pixels that the middle of a bent picture moves, down and to the right."""
_STRONG = 6 / 255
"""The root mean square that the purifier finds is 4 to 5.6 levels at eps 8, and from about 6 at eps 16."""
_NOISE = 3
"""In units of the perturbation's local root mean square, so there is hardly any where there is no attack."""
_CELL, _PITCH = 32, 96
"""The attack's strength is measured on a square of one side at every step of the other."""


@dataclass(frozen=True)
class Dithered:
    purifier: Purifier
    bend: bool | None = None
    """By default, a picture is bent unless its attack is strong."""
    grain: float = 0.7
    """What a bent picture gets, as a share of the noise."""
    inset: bool = False
    """Whether the pixels are part of a larger picture, which they must still join."""
    differentiable: ClassVar[bool] = True

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.cat([self._repaired(picture) for picture in pixels.split(1)])

    def adjusted(self, *, inset: bool, shrunk: bool, sample: Tensor | None) -> Self:
        bend = self.bend if sample is None else self._bends(self._strengths(sample))
        # Once enlarged, the grain would look like an attack.
        return replace(self, bend=bend, grain=0 if shrunk else self.grain, inset=self.inset or inset)

    def _repaired(self, pixels: Tensor) -> Tensor:
        strengths = self._strengths(pixels)
        level = _NOISE * functional.interpolate(
            strengths, pixels.shape[2:], mode="bilinear", align_corners=True
        )
        # The same noise each time, so that one image always gets one result.
        white = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0)).to(pixels.device)
        treat = self._bent if self._bends(strengths) else self._in_place
        return treat(pixels, level, white).clamp(0, 1)

    def _in_place(self, pixels: Tensor, level: Tensor, white: Tensor) -> Tensor:
        noise = level.clamp_max(12 / 255) * white
        # Opposite signs cancel most of the noise, and the turn averages out the net's own habits.
        upright = self.purifier((pixels + noise).clamp(0, 1))
        turned = self.purifier((pixels - noise).clamp(0, 1).flip(2, 3)).flip(2, 3)
        # A little more is taken away than predicted: a prediction made under doubt falls short.
        return pixels.lerp((upright + turned) / 2, 1.1)

    def _bent(self, pixels: Tensor, level: Tensor, white: Tensor) -> Tensor:
        level = level.clamp_max(13 / 255)
        # One pass would leave the noise's coarse part as blotches.
        coarse = functional.avg_pool2d(white, 4, ceil_mode=True)
        fine = white - functional.interpolate(coarse, white.shape[2:], mode="bilinear")
        purified = pixels.lerp(self.purifier(pixels.addcmul(level, fine).clamp(0, 1)), 1.15)
        return bent(purified, self.inset).addcmul(level, white.flip(2, 3), value=self.grain)

    def _bends(self, strengths: Tensor) -> bool:
        return bool(strengths.square().mean() < _STRONG**2) if self.bend is None else self.bend

    @torch.no_grad()
    def _strengths(self, pixels: Tensor) -> Tensor:
        rows, columns = (torch.arange(side) % _PITCH < _CELL for side in pixels.shape[2:])
        power = self.purifier.perturbation(pixels[:, :, rows][..., columns]).square().mean(1, keepdim=True)
        return functional.avg_pool2d(power, _CELL, ceil_mode=True).sqrt()


def bent(pixels: Tensor, inset: bool = False) -> Tensor:
    """The picture moved by `OFFSET` along both axes, squeezed and stretched to keep its frame.

    Rows and columns stay straight, unless it is an `inset`, whose rim must not slide along its surroundings.
    """

    def inward(places: Tensor) -> Tensor:
        return ((places.minimum(places.flip(0)) / RAMP).clamp_max(1) * torch.pi / 2).sin()

    height, width = pixels.shape[2:]
    rows, columns = (
        torch.arange(height, device=pixels.device)[:, None],
        torch.arange(width, device=pixels.device),
    )
    down, across = inward(rows), inward(columns)
    if inset:
        down = across = down * across
    sources = (2 * (columns - OFFSET * across) + 1) / width - 1, (2 * (rows - OFFSET * down) + 1) / height - 1
    grid = torch.stack(torch.broadcast_tensors(*sources), -1).expand(len(pixels), -1, -1, -1)
    return functional.grid_sample(pixels, grid, "bicubic", "border", align_corners=False)
