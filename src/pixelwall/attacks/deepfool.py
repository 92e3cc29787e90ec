"""DeepFool (Moosavi-Dezfooli et al., 2016): step across the nearest linearised boundary, in L2."""

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import Task
from pixelwall.attacks.minimal import MinimalAttack, nearest_boundary
from pixelwall.attacks.region import norms

NUDGE = 1e-4
"""Added to the gap in logits, without which the steps can shrink for ever and never cross."""


class DeepFool(MinimalAttack):
    name = "deepfool"
    steps: int = Field(default=50, ge=1)
    overshoot: float = Field(default=0.02, ge=0)
    candidates: int = Field(default=9, ge=1)
    """Wrong classes to consider, likeliest first. Each costs a backward pass a step."""

    def search(self, task: Task) -> Tensor:
        goal, pixels = task.untargeted_goal(), task.region.clean.clone()
        rows = torch.arange(len(pixels), device=pixels.device)
        for _ in range(self.steps):
            rows = rows[goal.take(rows)(pixels[rows]).margin <= 0]
            if not len(rows):
                break
            region = task.region.take(rows)
            normal, lead = nearest_boundary(goal.take(rows), pixels[rows], region, self.candidates, dual=2)
            reach = (1 + self.overshoot) * (lead.abs() + NUDGE) / norms(normal).square().clamp_min(1e-30)
            pixels[rows] = region.project(pixels[rows] + reach * normal)
        return pixels
