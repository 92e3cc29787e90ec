"""What every attack is given, and what it must do."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from pixelwall.attacks.defence import Defence
from pixelwall.attacks.goals import Goal, Misclassify
from pixelwall.attacks.loop import Direction, Update, ascend
from pixelwall.attacks.region import PerImage, Region
from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings


@dataclass(frozen=True)
class Task:
    """One batch to attack."""

    goal: Goal
    region: Region
    generator: torch.Generator
    defence: Defence | None = None

    def goal_as[G: Goal](self, kind: type[G]) -> G:
        if not isinstance(self.goal, kind):
            raise UsageError(f"this attack needs a {kind.__name__} goal, not {type(self.goal).__name__}")
        return self.goal

    def untargeted_goal(self) -> Misclassify:
        goal = self.goal_as(Misclassify)
        if goal.targeted:
            raise UsageError("this attack chooses its own class; for a target, use pgd, apgd, cw or square")
        return goal

    def precise(self) -> Self:
        return replace(self, goal=self.goal.precise())

    def take(self, rows: Tensor) -> Self:
        return replace(self, goal=self.goal.take(rows), region=self.region.take(rows))


class Attack(Settings):
    """A method and its settings. It only proposes images; `run_attack` judges them."""

    name: ClassVar[str]

    @abstractmethod
    def propose(self, task: Task) -> Tensor:
        """Attacked images [B,3,H,W]."""


class GradientAttack(Attack):
    """An attack that gives the shared loop a direction to follow."""

    steps: int = Field(default=10, ge=1)
    step_size: PositiveFloat | tuple[PositiveFloat, ...] | None = None
    """A share of the pixel range, for all images or for each. By default it follows from eps and `steps`."""
    update: Update = "sign"
    decay: float = Field(default=1.0, ge=0, le=1)
    """Of the momentum."""
    random_start: bool = False

    @abstractmethod
    def direction(self, task: Task) -> Direction: ...

    def default_step(self, eps: Tensor) -> Tensor:
        """Long enough to cross the box in the steps given, and never under a sixteenth of eps."""
        return eps * min(1, max(2.5 / self.steps, 1 / 16))

    def stride(self, task: Task) -> PerImage:
        return self.step_size or self.default_step(task.region.eps)

    def start(self, task: Task) -> Tensor:
        at_random = self.random_start or task.goal.flat_at_clean
        return task.region.random_point(task.generator) if at_random else task.region.clean

    def propose(self, task: Task) -> Tensor:
        return self.follow(self.direction(task), task)

    def follow(self, direction: Direction, task: Task, finished: Callable[[], bool] | None = None) -> Tensor:
        return ascend(
            direction,
            task.region,
            steps=self.steps,
            step_size=self.stride(task),
            update=self.update,
            decay=self.decay,
            start=self.start(task),
            finished=finished,
        )
