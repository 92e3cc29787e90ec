"""SSA-CWA (Dong et al., 2023): spectrum simulation inside the common-weakness update."""

import math
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import GradientAttack, Task
from pixelwall.attacks.goals import Encoder, MatchFeatures
from pixelwall.attacks.loop import Direction, Update, gradient_of
from pixelwall.attacks.region import gaussian, norms, uniform


class SSACWA(GradientAttack):
    """Push pooled features away from the clean image's, or towards a target's, one encoder after another."""

    name = "ssa-cwa"
    steps: int = Field(default=500, ge=1)
    update: Update = "momentum"
    samples: int = Field(default=20, ge=1)
    """Random spectra behind each gradient."""
    noise: float = Field(default=16 / 255, ge=0)
    spread: float = Field(default=0.5, ge=0, le=1)
    """Each DCT coefficient is scaled by a factor within this of one."""
    inner_step: float = Field(default=250, gt=0)

    def default_step(self, eps: Tensor) -> Tensor:
        return eps * max(1 / 5, 1 / self.steps)

    def start(self, task: Task) -> Tensor:
        # The simulated spectra already give a gradient at the clean image.
        return super().start(task) if self.random_start else task.region.clean

    def direction(self, task: Task) -> Direction:
        goal, clean = task.goal_as(MatchFeatures), task.region.clean
        down, across = (dct_matrix(side, clean.device) for side in clean.shape[2:])
        inner = torch.zeros_like(clean)

        def simulate(pixels: Tensor) -> Tensor:
            spectrum = down @ (pixels + self.noise * gaussian(pixels, task.generator)) @ across.T
            factors = 1 + self.spread * (2 * uniform(pixels.shape, task.generator, pixels) - 1)
            return down.T @ (spectrum * factors) @ across

        def direction(anchor: Tensor) -> Tensor:
            pixels = anchor
            for encoder, reference in zip(goal.encoders, goal.reference_features, strict=True):
                distance = partial(_distance, encoder, reference.pooled)
                gradient = torch.zeros_like(pixels)
                for _ in range(self.samples):
                    gradient += gradient_of(distance, simulate(pixels)) / self.samples
                inner.sub_(goal.sign * gradient / (norms(gradient) + 1e-5))
                pixels = task.region.project(pixels + self.inner_step * inner)
            return pixels - anchor

        return direction


def _distance(encoder: Encoder, reference: Tensor, pixels: Tensor) -> Tensor:
    return (encoder(pixels.clamp(0, 1)).pooled - reference).square().mean(dim=1)


def dct_matrix(side: int, device: torch.device) -> Tensor:
    """The orthonormal DCT-II, one frequency a row."""
    index = torch.arange(side, dtype=torch.float64)
    matrix = (math.pi / side * index[:, None] * (index + 0.5)).cos() * math.sqrt(2 / side)
    matrix[0] /= math.sqrt(2)
    return matrix.float().to(device)
