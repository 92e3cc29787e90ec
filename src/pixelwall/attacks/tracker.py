"""Keeps each image's best iterate, and can stop spending on images that have succeeded."""

from typing import NamedTuple

import torch
from torch import Tensor

from pixelwall.attacks.base import Task
from pixelwall.attacks.loop import gradient_of
from pixelwall.attacks.region import choose, to_8bit

CLEAR_MARGIN = 0.25
"""An attack stops early only this far past the boundary, so that another precision gives the same answer."""


class Slope(NamedTuple):
    gain: Tensor
    gradient: Tensor


class Tracker:
    """Evaluates a goal at iterates rounded to 8 bits, so that the best one is as good when saved."""

    def __init__(self, task: Task, *, samples: int = 1, stop_early: bool = False) -> None:
        self.goal, self.samples, self.stop_early = task.goal, samples, stop_early
        self.best = task.region.clean.clone()
        self.margin = torch.full((len(self.best),), -torch.inf, device=self.best.device)

    @property
    def done(self) -> Tensor:
        return self.margin > CLEAR_MARGIN

    def finished(self) -> bool:
        return self.stop_early and bool(self.done.all())

    def slope(self, pixels: Tensor, *, needs_gradient: bool = True) -> Slope:
        """The gain and its gradient. Both are zero for images that have stopped."""
        goal, rows = self.goal, torch.arange(len(pixels), device=pixels.device)
        if self.stop_early and self.done.any():
            rows = rows[~self.done]
            goal = goal.take(rows)
        trial = to_8bit(pixels[rows]).requires_grad_(needs_gradient)
        with torch.set_grad_enabled(needs_gradient):
            progress = goal(trial)
            total = progress.gain.sum()
        margin = progress.margin.detach()
        self.best[rows] = choose(margin > self.margin[rows], trial.detach(), self.best[rows])
        self.margin[rows] = torch.fmax(margin, self.margin[rows])
        slope = Slope(torch.zeros_like(self.margin), torch.zeros_like(pixels))
        slope.gain[rows] = progress.gain.detach()
        if needs_gradient and not self.finished():
            slope.gradient[rows] = torch.autograd.grad(total, trial)[0]
            for _ in range(self.samples - 1):
                slope.gradient[rows] += gradient_of(goal.gain, trial)
        return slope
