"""The Square attack (Andriushchenko et al., 2020): random search that needs scores but no gradients."""

import math
from bisect import bisect_left

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import Attack, Task
from pixelwall.attacks.region import choose, uniform

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""When the squares' area halves, in a run of 10,000 queries."""
CHECK_EVERY = 10
"""Queries between looks at which images are finished. Each look waits for the device."""


class Square(Attack):
    """Set a random square to a corner of the box, and keep it if it helps. Stops at each image's success."""

    name = "square"
    steps: int = Field(default=5000, ge=1)
    """Queries an image."""
    area: float = Field(default=0.8, gt=0, le=1)
    """The first squares' share of the image; the paper's p."""
    precise: bool = True
    """Query in float32. Half precision is several times faster, but can miss what a small square gains."""

    def propose(self, task: Task) -> Tensor:
        task = part = task.precise() if self.precise else task
        region = task.region
        stripes = (
            uniform((len(region.clean), 3, 1, region.clean.shape[3]), task.generator, region.clean) < 0.5
        )
        result, pixels = region.clean.clone(), torch.where(stripes, region.upper, region.lower)
        _, margin, gain = task.goal(pixels)
        rows = torch.arange(len(pixels), device=pixels.device)
        for query in range(self.steps - 1):
            if query % CHECK_EVERY == 0 and (margin > 0).any():
                result[rows] = pixels
                unfinished = ~part.goal.judge(pixels).achieved
                rows, pixels, margin, gain = (each[unfinished] for each in (rows, pixels, margin, gain))
                if not len(rows):
                    break
                part = task.take(rows)
            trial = self._repaint(pixels, part, query)
            progress = part.goal(trial)
            better = progress.sharp_gain > gain
            pixels = choose(better, trial, pixels)
            margin, gain = progress.margin.where(better, margin), progress.sharp_gain.where(better, gain)
        result[rows] = pixels
        return result

    def _repaint(self, pixels: Tensor, task: Task, query: int) -> Tensor:
        height, width = pixels.shape[2:]
        area = self.area / 2 ** bisect_left(HALVINGS, query * 10_000 // self.steps)
        side = min(max(round(math.sqrt(area * height * width)), 1), height, width)
        draws = uniform((len(pixels), 5, 1, 1), task.generator, pixels)
        down = (
            torch.arange(height, device=pixels.device)[:, None] - (draws[:, :1] * (height - side + 1)).floor()
        )
        across = torch.arange(width, device=pixels.device) - (draws[:, 1:2] * (width - side + 1)).floor()
        inside = ((down >= 0) & (down < side)) & ((across >= 0) & (across < side))

        def paint(raised: Tensor) -> Tensor:
            return torch.where(raised, task.region.upper, task.region.lower).where(inside, pixels)

        trial = paint(draws[:, 2:] < 0.5)
        # A square that is already in those colours would waste the query.
        return choose((trial == pixels).flatten(1).all(dim=1), paint(draws[:, 2:] >= 0.5), trial)
