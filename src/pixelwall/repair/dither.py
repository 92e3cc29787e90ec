"""The default repair: the purifier, run under noise wherever it finds an attack.

Alone, the purifier takes an attack's grain away but keeps some of the faint objects painted with it.
Under more grain it trusts faint detail less. Where it finds no attack there is hardly any noise.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.repair.purifier import Purifier

_CELL = 32
"""The attack's strength is measured over squares of this many pixels."""


@dataclass(frozen=True)
class Dithered:
    purifier: Purifier
    noise: float = 3
    """In units of the perturbation's local root mean square."""
    most_noise: float = 12 / 255
    """More would help against attacks made on the model itself, but the result would often be flagged."""
    gain: float = 1.1
    """On what is taken away: a prediction made under doubt falls short."""
    differentiable: ClassVar[bool] = True

    def __call__(self, pixels: Tensor) -> Tensor:
        with torch.no_grad():
            power = self.purifier.perturbation(pixels).square().mean(1, keepdim=True)
            cells = [max(1, side // _CELL) for side in pixels.shape[-2:]]
            strength = functional.adaptive_avg_pool2d(power, (cells[0], cells[1])).sqrt()
            strength = functional.interpolate(strength, pixels.shape[-2:], mode="bilinear")
        # The same noise each time, so that one image always gets one result.
        grain = torch.randn(pixels.shape[1:], generator=torch.Generator().manual_seed(0))
        noise = (self.noise * strength).clamp_max(self.most_noise) * grain.to(pixels.device)
        # Opposite signs cancel most of the noise, and the turn averages out the net's own habits.
        upright = self.purifier((pixels + noise).clamp(0, 1))
        turned = self.purifier((pixels - noise).clamp(0, 1).flip(2, 3)).flip(2, 3)
        return pixels.lerp((upright + turned) / 2, self.gain).clamp(0, 1)
