"""Feature matching on surrogate encoders, and M-Attack, its form with random crops."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle, repeat
from typing import Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from pixelwall.attacks.base import GradientAttack, Task
from pixelwall.attacks.crops import random_boxes, resized_crops
from pixelwall.attacks.goals import Encoder, MatchFeatures
from pixelwall.attacks.loop import Direction
from pixelwall.models.surrogates import Features

CROP_SIDE = 224
"""Crops are resampled to this, unless the encoder has a `size` of its own."""

View = Callable[[Tensor, tuple[int, int]], Tensor]
References = Callable[[int, View], Features]
"""What the encoder of this index should see, given the step's view of the reference images."""


def _size(encoder: Encoder) -> tuple[int, int]:
    return getattr(encoder, "size", (CROP_SIDE, CROP_SIDE))


class FeatureMatching(GradientAttack):
    """Raise the cosine to the target's features or, untargeted, lower it to the clean image's."""

    name = "feature-matching"
    steps: int = Field(default=40, ge=1)
    features: Literal["pooled", "tokens"] = "pooled"
    """`tokens` compares each patch with the patch in the same place."""
    crop: tuple[float, float] | None = None
    """The least and greatest share of the area in a fresh random crop each step."""

    @field_validator("crop")
    @classmethod
    def _check_crop(cls, crop: tuple[float, float] | None) -> tuple[float, float] | None:
        if crop is not None and not 0 < crop[0] <= crop[1] <= 1:
            raise ValueError("needs 0 < least <= greatest <= 1")
        return crop

    def direction(self, task: Task) -> Direction:
        sign, slopes = task.goal_as(MatchFeatures).sign, self.slopes(task)
        return lambda pixels: (
            sign * sum((gradient for _, gradient in slopes(pixels)), torch.zeros_like(pixels))
        )

    def likeness(self, seen: Features, reference: Features, generator: torch.Generator) -> Tensor:
        if self.features == "tokens":
            return cosine_similarity(seen.tokens, reference.tokens, dim=2).mean(dim=1)
        return cosine_similarity(seen.pooled, reference.pooled)

    def slopes(self, task: Task) -> Callable[[Tensor], Iterator[tuple[Tensor, Tensor]]]:
        """For each step's pixels, each encoder's likeness [B] and its gradient, one graph at a time."""
        goal, reference_of = task.goal_as(MatchFeatures), self.references(task)
        schedule = self.schedule(len(goal.encoders))

        def slopes(pixels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            view, reference_view = self._views(task, pixels)
            for index in next(schedule):
                encoder = goal.encoders[index]
                with torch.no_grad():
                    reference = reference_of(index, reference_view)
                with torch.enable_grad():
                    trial = pixels.detach().requires_grad_()
                    likeness = self.likeness(encoder(view(trial, _size(encoder))), reference, task.generator)
                    gradient = torch.autograd.grad(likeness.sum(), trial)[0]
                yield likeness.detach(), gradient

        return slopes

    def schedule(self, encoders: int) -> Iterator[Sequence[int]]:
        """Which encoders each step uses."""
        return repeat(range(encoders))

    def references(self, task: Task) -> References:
        goal = task.goal_as(MatchFeatures)

        def reference(index: int, view: View) -> Features:
            encoder = goal.encoders[index]
            return (
                encoder(view(goal.reference, _size(encoder))) if self.crop else goal.reference_features[index]
            )

        return reference

    def _views(self, task: Task, pixels: Tensor) -> tuple[View, View]:
        """How this step looks at the attacked images, and at the reference."""
        if self.crop is None:
            return (lambda images, _: images,) * 2
        ours = theirs = random_boxes(pixels, self.crop, task.generator)
        if task.goal_as(MatchFeatures).targets is not None and self.features == "pooled":
            theirs = random_boxes(pixels, self.crop, task.generator)
        return partial(resized_crops, ours), partial(resized_crops, theirs)


class MAttack(FeatureMatching):
    """Match random crops of the image to random crops of the target (Li et al., 2025)."""

    name = "m-attack"
    steps: int = Field(default=300, ge=1)
    crop: tuple[float, float] | None = (0.5, 0.9)
    least_step: float = Field(default=1 / 16, gt=0, le=1)
    """The shortest default step, as a share of eps."""
    take_turns: bool = False
    """Use one encoder a step, in turn. With momentum, each step still carries the others' directions."""
    target_crops: int = Field(default=0, ge=0)
    """Encode this many crops of the target once, and aim at their mean. Zero draws a fresh one each step."""
    repel: float = Field(default=0, ge=0, lt=1)
    """How much of the clean image's embedding is taken off the target's."""

    def default_step(self, eps: Tensor) -> Tensor:
        return eps * min(1, max(2.5 / self.steps, self.least_step))

    def schedule(self, encoders: int) -> Iterator[Sequence[int]]:
        return cycle([index] for index in range(encoders)) if self.take_turns else super().schedule(encoders)

    def references(self, task: Task) -> References:
        goal, fresh = task.goal_as(MatchFeatures), super().references(task)
        if goal.targets is None or self.features == "tokens" or not (self.target_crops or self.repel):
            return fresh

        def aim(index: int, crops: Sequence[Features]) -> list[Features]:
            """Each crop's tokens, with the embeddings that all of them share."""
            shared = {
                name: torch.stack([normalize(getattr(crop, name)) for crop in crops]).mean(dim=0)
                - self.repel * normalize(getattr(goal.clean_features[index], name))
                for name in ("pooled", "summary")
            }
            return [crop._replace(pooled=shared["pooled"], summary=shared["summary"]) for crop in crops]

        @cache
        def encoded(index: int) -> Iterator[Features]:
            views = [self._views(task, goal.clean)[1] for _ in range(self.target_crops)]
            return cycle(aim(index, [fresh(index, view) for view in views]))

        if self.target_crops:
            return lambda index, _: next(encoded(index))
        return lambda index, view: aim(index, [fresh(index, view)])[0]
