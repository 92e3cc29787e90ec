"""Auto-PGD (Croce and Hein, 2020): PGD that halves its own step size."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import Attack, Task
from pixelwall.attacks.goals import Misclassify, Progress
from pixelwall.attacks.region import choose
from pixelwall.attacks.tracker import Tracker

INERTIA = 0.25
PATIENCE = 0.75
"""The step is halved unless more than this share of the steps since the last check raised the gain."""


class APGD(Attack):
    """On cross-entropy, or any other goal's gain. Returns the iterate with the widest margin."""

    name = "apgd"
    steps: int = Field(default=10, ge=1)
    samples: int = Field(default=1, ge=1)
    """Gradients to average in each step, for a model or goal that is random."""
    stop_early: bool = False
    """Leave each image at its first success: quick for measuring accuracy, but the images are weaker."""

    def propose(self, task: Task) -> Tensor:
        return self.search(task).best

    def search(self, task: Task) -> Tracker:
        region, tracker = task.region, Tracker(task, samples=self.samples, stop_early=self.stop_early)
        pixels = previous = best = region.random_point(task.generator)
        gain, gradient = best_gain, best_gradient = tracker.slope(pixels)
        size, checked_gain = 2 * region.eps, best_gain
        rises, halved = torch.zeros_like(gain), torch.ones_like(gain, dtype=torch.bool)
        windows = checkpoints(self.steps)
        for step in range(1, self.steps + 1):
            if tracker.finished():
                break
            aim = region.project(torch.addcmul(pixels, size, gradient.nan_to_num().sign()))
            if step > 1:
                aim = region.project(aim.lerp(2 * pixels - previous, INERTIA))
            previous, pixels, last_gain = pixels, aim, gain
            gain, gradient = tracker.slope(pixels, needs_gradient=step < self.steps)
            rises += gain > last_gain
            better = gain > best_gain
            best, best_gradient = choose(better, pixels, best), choose(better, gradient, best_gradient)
            best_gain = torch.fmax(gain, best_gain)
            if step in windows:
                halved = (rises <= PATIENCE * windows[step]) | (~halved & (best_gain <= checked_gain))
                size = choose(halved, size / 2, size)
                pixels, gradient = choose(halved, best, pixels), choose(halved, best_gradient, gradient)
                checked_gain, rises = best_gain, torch.zeros_like(rises)
        return tracker


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which progress is checked, each with the number of steps since the last check."""
    window, shortest, shrink = (max(int(share * steps), 1) for share in (0.22, 0.06, 0.03))
    windows, step = {}, window
    while step < steps:
        windows[step] = window
        window = max(window - shrink, shortest)
        step += window
    return windows


class APGDT(APGD):
    """APGD on the targeted DLR loss, towards each runner-up class in turn until one succeeds."""

    name = "apgd-t"
    candidates: int = Field(default=9, ge=1)

    def propose(self, task: Task) -> Tensor:
        goal, result = task.untargeted_goal(), task.region.clean.clone()
        others = goal.split(goal.model(result))[1]
        rows = torch.arange(len(result), device=result.device)
        margin = torch.full_like(others[:, 0], -torch.inf)
        for rivals in others.topk(min(self.candidates, others.shape[1] - 1), dim=1).indices.T:
            towards = _TowardsRival(goal.model, goal.labels, rivals=rivals)
            tracker = self.search(replace(task, goal=towards).take(rows))
            result[rows] = choose(tracker.margin > margin[rows], tracker.best, result[rows])
            margin[rows] = torch.fmax(tracker.margin, margin[rows])
            rows = rows[~goal.take(rows).judge(result[rows]).achieved]
            if not len(rows):
                break
        return result


@dataclass(frozen=True, kw_only=True)
class _TowardsRival(Misclassify):
    """Any wrong class will do, but the gain is one rival's lead, in units that ignore the logits' scale."""

    rivals: Tensor

    def progress(self, logits: Tensor) -> Progress:
        lead = (logits.gather(1, self.rivals[:, None]) - logits.gather(1, self.labels[:, None]))[:, 0]
        if logits.shape[1] >= 4:
            top = logits.topk(4, dim=1).values
            lead = lead / (top[:, 0] - top[:, 2:].mean(dim=1) + 1e-12)
        return super().progress(logits)._replace(gain=lead)

    def take(self, rows: Tensor) -> Self:
        return replace(self, labels=self.labels[rows], rivals=self.rivals[rows])
