"""The default repair: the purifier under noise, a small bend, and a fine grain.

Alone, the purifier keeps some of the faint objects that a transfer attack paints, and about half of the
mid-frequency texture of an attack made on the model itself. Under noise it trusts faint detail less. The
bend takes what is left off the model's patch grid, and the grain masks it. Where the purifier finds no
attack there is hardly any noise or grain.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.repair.purifier import Purifier

RAMP = 48
"""Within this many pixels of an edge the bend fades to nothing, so no content leaves the picture."""
_CELL, _PITCH = 32, 96
"""The attack's strength is measured on a square of one side at every step of the other."""


@dataclass(frozen=True)
class Dithered:
    purifier: Purifier
    noise: float = 3
    """In units of the perturbation's local root mean square."""
    most_noise: float = 13 / 255
    """More noise, bend or grain helps against attacks made on the model itself, and costs likeness."""
    gain: float = 1.15
    """On what is taken away: a prediction made under doubt falls short."""
    offset: float = 6
    """Pixels that the middle of the picture moves, down and to the right."""
    grain: float = 0.7
    """As a share of the noise."""
    inset: bool = False
    """Whether the pixels are part of a larger picture, which they must still join."""
    differentiable: ClassVar[bool] = True

    def __call__(self, pixels: Tensor) -> Tensor:
        level = (self.noise * self._strength(pixels)).clamp_max(self.most_noise)
        # The same noise each time, so that one image always gets one result.
        white = torch.randn(1, *pixels.shape[1:], generator=torch.Generator().manual_seed(0)).to(
            pixels.device
        )
        # The purifier would leave the noise's coarse part as blotches.
        fine = white - functional.interpolate(
            functional.avg_pool2d(white, 4, ceil_mode=True), white.shape[2:], mode="bilinear"
        )
        purified = pixels.lerp(self.purifier(pixels.addcmul(level, fine).clamp(0, 1)), self.gain)
        moved = bent(purified, self.offset, self.inset)
        return moved.addcmul(level, white.flip(2, 3), value=self.grain).clamp(0, 1)

    @torch.no_grad()
    def _strength(self, pixels: Tensor) -> Tensor:
        rows, columns = (torch.arange(side) % _PITCH < _CELL for side in pixels.shape[2:])
        power = self.purifier.perturbation(pixels[:, :, rows][..., columns]).square().mean(1, keepdim=True)
        cells = functional.avg_pool2d(power, _CELL, ceil_mode=True).sqrt()
        return functional.interpolate(cells, pixels.shape[2:], mode="bilinear", align_corners=True)


def bent(pixels: Tensor, offset: float, inset: bool = False) -> Tensor:
    """The picture moved by `offset` along both axes, squeezed and stretched to keep its frame.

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
    sources = (2 * (columns - offset * across) + 1) / width - 1, (2 * (rows - offset * down) + 1) / height - 1
    grid = torch.stack(torch.broadcast_tensors(*sources), -1).expand(len(pixels), -1, -1, -1)
    return functional.grid_sample(pixels, grid, "bicubic", "border", align_corners=False)
