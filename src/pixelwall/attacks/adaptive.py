"""Attacks that know the defence: joint loss, orthogonal and selective PGD, EOT and BPDA."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from pydantic import Field, SerializeAsAny
from torch import Tensor

from pixelwall.attacks.apgd import APGDT
from pixelwall.attacks.base import Attack, GradientAttack, Task
from pixelwall.attacks.deepfool import DeepFool
from pixelwall.attacks.defence import Defence
from pixelwall.attacks.fab import FAB
from pixelwall.attacks.goals import Goal, Progress, Ruling
from pixelwall.attacks.pgd import PGD
from pixelwall.attacks.region import choose, to_8bit, unit
from pixelwall.core.errors import UsageError

Strategy = Literal["joint", "orthogonal", "selective"]

WEIGHT_RANGE = (0.02, 50.0)
GOAL_MARGIN = 0.05


class Adaptive(Attack):
    """Runs `attack` against the defence given to the harness.

    A purifier is crossed by its own gradient or by BPDA. A detector is handled by `strategy`:

    - `joint` adds the attack's direction and the one that lowers the score, each at unit length. Each image's
      weight rises while it is flagged and falls while it passes. Returns the strongest iterate that passes.
    - `orthogonal` (Bryniarski et al., 2022) follows the attack until the goal is met and then lowers the
      score, each time without the component along the other. Returns the success with the lowest score.
    - `selective` is the same without that projection.

    APGD, CW and Square have loops of their own. They get `weight` times the score's excess as a penalty.
    """

    name = "adaptive"
    attack: SerializeAsAny[Attack]
    strategy: Strategy = "joint"
    weight: float = Field(default=1.0, gt=0)
    growth: float = Field(default=1.25, ge=1)
    """How fast `joint` changes the weight. One keeps it fixed."""
    samples: int = Field(default=1, ge=1)
    """Draws of a random defence to average over (EOT)."""

    def propose(self, task: Task) -> Tensor:
        if task.defence is None:
            raise UsageError("an adaptive attack needs a defence to adapt to")
        if isinstance(self.attack, APGDT | DeepFool | FAB):
            raise UsageError(f"{self.attack.name} cannot adapt to a defence; use pgd, apgd, cw or square")
        if not isinstance(self.attack, GradientAttack):
            if self.strategy != "joint":
                raise UsageError(f"{self.attack.name} can only adapt with the joint strategy")
            evading = _Evading(task.goal, task.defence, self.weight, self.samples)
            return self.attack.propose(replace(task, goal=evading))
        if isinstance(self.attack, PGD) and self.attack.stop_early:
            raise UsageError(f"{self.attack.name} cannot both adapt to a defence and stop early")
        search = _Search(self, self.attack, task, task.defence)
        search.visit(self.attack.follow(search.direction, task))
        return search.best


class _Search:
    """The direction for the shared loop, and a record of the best iterate by the real defence's verdict."""

    def __init__(self, settings: Adaptive, attack: GradientAttack, task: Task, defence: Defence) -> None:
        self.settings, self.defence, self.goal = settings, defence, task.goal
        self.advance, self.best = attack.direction(task), task.region.clean
        self.rank = torch.full((len(self.best),), -1, device=self.best.device)
        self.merit = torch.zeros(len(self.best), device=self.best.device)
        self.weight = torch.full_like(self.merit, settings.weight)

    def direction(self, pixels: Tensor) -> Tensor:
        pixels, settings = to_8bit(pixels), self.settings
        forwards, hiding = torch.zeros_like(pixels), torch.zeros_like(pixels)
        score = torch.zeros_like(self.merit)
        for _ in range(settings.samples):
            with torch.enable_grad():
                trial = pixels.detach().requires_grad_()
                purified = self.defence.purified(trial)
                if self.defence.soft_margin is not None:
                    margin = self.defence.soft_margin(trial)
                    hiding -= torch.autograd.grad(margin.sum(), trial)[0].nan_to_num()
                    score += margin.detach() / settings.samples
            forwards += torch.autograd.grad(purified, trial, self.advance(purified.detach()))[0].nan_to_num()
        met, flagged = self.visit(pixels, score)
        forwards, hiding = unit(forwards), unit(hiding)
        if settings.strategy == "joint":
            self.weight *= torch.where(flagged, settings.growth, 1 / settings.growth)
            return forwards + self.weight.clamp_(*WEIGHT_RANGE).view(-1, 1, 1, 1) * hiding
        if settings.strategy == "orthogonal":
            overlap = (forwards * hiding).sum(dim=(1, 2, 3), keepdim=True)
            forwards, hiding = forwards - overlap * hiding, hiding - overlap * forwards
        return choose(met, hiding, forwards)

    def visit(self, pixels: Tensor, score: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Record an iterate, and return where it meets the goal and where it is flagged."""
        pixels, defence = to_8bit(pixels), self.defence
        progress, flagged = self.goal(defence.purified(pixels)), defence.flagged(pixels)
        met, merit = progress.margin > GOAL_MARGIN, progress.gain
        if self.settings.strategy != "joint" and defence.soft_margin is not None:
            merit = merit.where(~met, -(defence.soft_margin(pixels) if score is None else score))
        rank = 2 * met + ~flagged
        better = (rank > self.rank) | ((rank == self.rank) & (merit > self.merit))
        self.best = choose(better, pixels, self.best)
        self.rank, self.merit = rank.where(better, self.rank), merit.where(better, self.merit)
        return met, flagged


@dataclass(frozen=True)
class _Evading(Goal):
    """Meet `goal` through the defence, and pass."""

    goal: Goal
    defence: Defence
    weight: float
    samples: int

    def __call__(self, pixels: Tensor) -> Progress:
        draws = [torch.stack(self._draw(pixels)) for _ in range(self.samples)]
        return Progress(*torch.stack(draws).mean(dim=0))

    def _draw(self, pixels: Tensor) -> Progress:
        gain, margin, sharp_gain = progress = self.goal(self.defence.purified(pixels))
        if self.defence.soft_margin is None:
            return progress
        score = self.defence.soft_margin(pixels)
        penalty = self.weight * (score + GOAL_MARGIN).relu()
        return Progress(gain - penalty, margin.minimum(-score), sharp_gain - penalty)

    def take(self, rows: Tensor) -> Self:
        return replace(self, goal=self.goal.take(rows))

    def precise(self) -> Self:
        return replace(self, goal=self.goal.precise())

    @property
    def flat_at_clean(self) -> bool:
        return self.goal.flat_at_clean

    def judge(self, pixels: Tensor) -> Ruling:
        achieved, details = self.goal.judge(self.defence.purified(pixels))
        return Ruling(achieved & ~self.defence.flagged(pixels), details)
