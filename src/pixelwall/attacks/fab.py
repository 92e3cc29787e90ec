"""FAB (Croce and Hein, 2020): walk along the decision boundary towards the clean image, in L-infinity."""

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import Task
from pixelwall.attacks.minimal import MinimalAttack, nearest_boundary
from pixelwall.attacks.region import Region, choose, norms

NEWTON_ROUNDS = 8


class FAB(MinimalAttack):
    name = "fab"
    steps: int = Field(default=10, ge=1)
    candidates: int = Field(default=9, ge=1)
    """Wrong classes to consider, likeliest first. Each costs a backward pass a step."""
    max_bias: float = Field(default=0.1, ge=0, le=1)
    """The most weight given to the step from the clean image; the paper's alpha."""
    overshoot: float = Field(default=1.05, ge=1)
    retreat: float = Field(default=0.9, gt=0, le=1)
    """The share of the change kept after a success; the paper's beta."""

    def search(self, task: Task) -> Tensor:
        goal, region = task.untargeted_goal(), task.region
        pixels = best = clean = region.clean
        smallest = torch.where(goal(clean).margin > 0, 0, torch.inf)
        for _ in range(self.steps):
            normal, lead = nearest_boundary(goal, pixels, region, self.candidates, dual=1)
            lead_at_clean = lead + (normal * (clean - pixels)).sum(dim=(1, 2, 3), keepdim=True)
            from_here = step_to_plane(pixels, normal, lead, region)
            from_clean = step_to_plane(clean, normal, lead_at_clean, region)
            here, there = (norms(step, torch.inf).clamp_min(1e-8) for step in (from_here, from_clean))
            bias = (here / (here + there)).clamp_max(self.max_bias)
            pixels = (pixels + self.overshoot * from_here).lerp(clean + self.overshoot * from_clean, bias)
            pixels = region.project(pixels)
            crossed, size = goal(pixels).margin > 0, norms(pixels - clean, torch.inf).flatten()
            better = crossed & (size < smallest)
            best, smallest = choose(better, pixels, best), size.where(better, smallest)
            pixels = choose(crossed, clean.lerp(pixels, self.retreat), pixels)
        return choose(smallest.isfinite(), best, pixels)


def step_to_plane(start: Tensor, normal: Tensor, lead: Tensor, region: Region) -> Tensor:
    """The step of least L-infinity norm with `lead + normal . step = 0`, or as near as `region` allows.

    Every value moves by the same radius or until it meets the box. The lead gained is concave and piecewise
    linear in the radius, so Newton's method finds it from below, with no sorting.
    """
    way, weights = -(lead * normal).sign(), normal.abs()
    room = torch.where(way > 0, region.upper - start, start - region.lower)
    radius = torch.zeros_like(lead)
    for _ in range(NEWTON_ROUNDS):
        missing = lead.abs() - norms(weights * room.clamp_max(radius), 1)
        radius = (radius + missing / norms(weights * (room > radius), 1).clamp_min(1e-30)).clamp(0, 1)
    return way * room.clamp_max(radius)
