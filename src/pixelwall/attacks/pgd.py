"""FGSM and its iterated relatives. They work on any goal."""

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import GradientAttack, Task
from pixelwall.attacks.loop import Direction, Update, gradient_of
from pixelwall.attacks.region import choose, to_8bit

CLEAR_MARGIN = 0.25
"""An attack stops early only this far past the boundary, so that another precision gives the same answer."""


class PGD(GradientAttack):
    """Projected gradient descent from a random start (Madry et al., 2018)."""

    name = "pgd"
    random_start: bool = True
    samples: int = Field(default=1, ge=1)
    """Gradients to average in each step, for a model or goal that is random."""
    stop_early: bool = False
    """Leave each image at its first success: quick for measuring accuracy, but the images are weaker."""

    def direction(self, task: Task) -> Direction:
        def direction(pixels: Tensor) -> Tensor:
            total = gradient_of(task.goal.gain, pixels)
            for _ in range(self.samples - 1):
                total += gradient_of(task.goal.gain, pixels)
            return total

        return direction

    def propose(self, task: Task) -> Tensor:
        if not self.stop_early:
            return super().propose(task)
        search = _UntilSuccess(task, self.samples)
        last = self.follow(search, task)
        return choose(search.done, search.found, last)


class BIM(PGD):
    """The basic iterative method (Kurakin et al., 2017): PGD from the clean image."""

    name = "bim"
    random_start: bool = False


class FGSM(BIM):
    """One full step (Goodfellow et al., 2015)."""

    name = "fgsm"
    steps: int = Field(default=1, ge=1, le=1)


class MIM(BIM):
    """The momentum iterative method (Dong et al., 2018)."""

    name = "mim"
    update: Update = "momentum"


class EOTPGD(PGD):
    """PGD on the expected gradient (Athalye et al., 2018). On a deterministic model it equals PGD."""

    name = "eot-pgd"
    samples: int = Field(default=2, ge=1)


class _UntilSuccess:
    """A direction that keeps each image's first success and spends nothing on it afterwards."""

    def __init__(self, task: Task, samples: int) -> None:
        self.goal, self.samples = task.goal, samples
        self.found = task.region.clean.clone()
        self.done = torch.zeros(len(self.found), dtype=torch.bool, device=self.found.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        rows = (~self.done).nonzero()[:, 0]
        goal, trial = self.goal.take(rows), to_8bit(pixels[rows]).requires_grad_()
        with torch.enable_grad():
            gain, margin = goal(trial)
            total = gain.sum()
        self.found[rows], self.done[rows] = trial.detach(), margin > CLEAR_MARGIN
        direction = torch.zeros_like(pixels)
        if not self.finished():
            direction[rows] = torch.autograd.grad(total, trial)[0]
            for _ in range(self.samples - 1):
                direction[rows] += gradient_of(goal.gain, trial)
        return direction

    def finished(self) -> bool:
        return bool(self.done.all())
