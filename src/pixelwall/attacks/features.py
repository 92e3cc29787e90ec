"""Feature matching on surrogate encoders, and M-Attack, its form with random crops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn.functional import cosine_similarity

from pixelwall.attacks.base import GradientAttack, Task
from pixelwall.attacks.crops import random_boxes, resized_crops
from pixelwall.attacks.goals import MatchFeatures
from pixelwall.attacks.loop import Direction
from pixelwall.models.surrogates import Features

CROP_SIDE = 224
"""Crops are resampled to this, unless the encoder has a `size` of its own."""

View = Callable[[Tensor, tuple[int, int]], Tensor]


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
        sign = task.goal_as(MatchFeatures).sign
        return lambda pixels: (
            sign * sum((gradient for _, gradient in self.gradients(task, pixels)), torch.zeros_like(pixels))
        )

    def likeness(self, seen: Features, reference: Features, generator: torch.Generator) -> Tensor:
        if self.features == "tokens":
            return cosine_similarity(seen.tokens, reference.tokens, dim=2).mean(dim=1)
        return cosine_similarity(seen.pooled, reference.pooled)

    def gradients(self, task: Task, pixels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each encoder's likeness [B] and its gradient. Only one encoder's graph is in memory at a time."""
        goal = task.goal_as(MatchFeatures)
        view, reference_view = self._views(task, pixels)
        for index, encoder in enumerate(goal.encoders):
            size = getattr(encoder, "size", (CROP_SIDE, CROP_SIDE))
            if self.crop is None:
                reference = goal.reference_features[index]
            else:
                with torch.no_grad():
                    reference = encoder(reference_view(goal.reference, size))
            with torch.enable_grad():
                trial = pixels.detach().requires_grad_()
                likeness = self.likeness(encoder(view(trial, size)), reference, task.generator)
                gradient = torch.autograd.grad(likeness.sum(), trial)[0]
            yield likeness.detach(), gradient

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
