"""Carlini and Wagner's L2 attack (2017). It works on any goal."""

import torch
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.base import Task
from pixelwall.attacks.loop import Stepper
from pixelwall.attacks.minimal import MinimalAttack
from pixelwall.attacks.region import choose


class CW(MinimalAttack):
    """Adam on squared distance plus `c` times the shortfall from the goal, in tanh space."""

    name = "cw"
    steps: int = Field(default=50, ge=1)
    c: float = Field(default=1.0, gt=0)
    confidence: float = Field(default=0.0, ge=0)
    """The margin to aim for; the paper's kappa."""
    learning_rate: float = Field(default=0.01, gt=0)
    searches: int = Field(default=1, ge=1)
    """Runs of `steps` steps, with a binary search on each image's `c` between them."""

    def search(self, task: Task) -> Tensor:
        region = task.region
        best = pixels = clean = region.clean
        start = region.random_point(task.generator) if task.goal.flat_at_clean else clean
        smallest = torch.full((len(clean),), torch.inf, device=clean.device)
        c, too_low, enough = torch.full_like(smallest, self.c), torch.zeros_like(smallest), smallest.clone()
        for _ in range(self.searches):
            # Just inside the range, since pure black and white lie at infinity and could never move.
            free, stepper = ((2 * start - 1) * (1 - 1e-6)).atanh(), Stepper("adam")
            met_once = torch.zeros_like(smallest, dtype=torch.bool)
            for _ in range(self.steps):
                with torch.enable_grad():
                    trial = region.project((free.requires_grad_().tanh() + 1) / 2)
                    progress, distance = task.goal(trial), (trial - clean).square().sum(dim=(1, 2, 3))
                    met = progress.margin > self.confidence
                    objective = c * ~met * progress.sharp_gain - distance
                    gradient = torch.autograd.grad(objective.sum(), free)[0]
                pixels, better = trial.detach(), met & (distance < smallest)
                best, smallest = choose(better, pixels, best), distance.detach().where(better, smallest)
                met_once |= met
                free = free.detach() + self.learning_rate * stepper(gradient)
            enough, too_low = c.where(met_once, enough), too_low.where(met_once, c)
            c = torch.where(enough.isfinite(), (too_low + enough) / 2, 10 * c)
        return choose(smallest.isfinite(), best, pixels)
