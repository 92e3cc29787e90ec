"""What an attacker wants from a model, apart from how it is pursued."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from pixelwall.core.errors import ModelError, UsageError
from pixelwall.models.classifier import Classifier
from pixelwall.models.surrogates import Features

Encoder = Callable[[Tensor], Features]


class Progress(NamedTuple):
    """How near each image is to the goal. All are [B] and differentiable."""

    gain: Tensor
    """What gradient attacks raise."""
    margin: Tensor
    """Positive where the goal is met."""
    sharp_gain: Tensor
    """What CW and Square raise: the margin where that is one difference of logits, else the gain."""


class Ruling(NamedTuple):
    """What the real model makes of finished images."""

    achieved: Tensor
    """[B] bool."""
    details: dict[str, list[Any]]
    """The evidence, such as the predicted class: for each name, one JSON value an image."""


class Goal(ABC):
    """One goal for each image of a batch."""

    @abstractmethod
    def __call__(self, pixels: Tensor) -> Progress: ...

    @abstractmethod
    def take(self, rows: Tensor) -> Self:
        """The goal of these rows alone."""

    @abstractmethod
    def judge(self, pixels: Tensor) -> Ruling:
        """Decide on 8-bit images, as the deployed model would."""

    def gain(self, pixels: Tensor) -> Tensor:
        return self(pixels).gain

    def precise(self) -> Self:
        """This goal without rounding or sampling noise, for attacks that compare nearby points."""
        return self

    @property
    def flat_at_clean(self) -> bool:
        """Whether the gain has no gradient at the clean image, so that an attack must start elsewhere."""
        return False


@dataclass(frozen=True)
class Misclassify(Goal):
    """Make a classifier leave `labels` [B] or, when `targeted`, choose them."""

    model: Classifier | Callable[[Tensor], Tensor]
    """From pixels to logits."""
    labels: Tensor
    targeted: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.labels, Tensor) or self.labels.is_floating_point():
            raise UsageError("labels must be a tensor of class numbers, such as torch.tensor([3, 7])")

    def __call__(self, pixels: Tensor) -> Progress:
        return self.progress(self.model(pixels))

    def progress(self, logits: Tensor) -> Progress:
        own, others = self.split(logits.float())
        sign = -1 if self.targeted else 1
        # The log-odds against the label. Its gradient points exactly as cross-entropy's does, but does
        # not underflow to zero on a confident model, which would pass for robustness.
        margin = sign * (others.amax(dim=1) - own)
        return Progress(sign * (others.logsumexp(dim=1) - own), margin, margin)

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The label's logit [B], and all logits with the label's set to minus infinity."""
        if self.labels.shape != logits.shape[:1]:
            raise UsageError(f"got labels of shape {list(self.labels.shape)} for {len(logits)} images")
        # Reading them from a GPU would make each step wait.
        for label in self.labels.tolist() if self.labels.is_cpu else ():
            if not 0 <= label < logits.shape[1]:
                raise UsageError(f"got the label {label} for a model with {logits.shape[1]} classes")
        own = logits.gather(1, self.labels[:, None])[:, 0]
        return own, logits.scatter(1, self.labels[:, None], -torch.inf)

    def take(self, rows: Tensor) -> Self:
        return replace(self, labels=self.labels[rows])

    def precise(self) -> Self:
        return replace(self, model=self.model.in_float32()) if isinstance(self.model, Classifier) else self

    def judge(self, pixels: Tensor) -> Ruling:
        model = self.model.deployed if isinstance(self.model, Classifier) else self.model
        logits = model(pixels)
        if logits.isnan().any():
            raise ModelError("the model gave logits that are not numbers")
        predicted = logits.argmax(dim=1)
        details = {"target" if self.targeted else "label": self.labels.tolist()}
        return Ruling(
            (predicted == self.labels) == self.targeted, details | {"predicted": predicted.tolist()}
        )


@dataclass(frozen=True)
class MatchFeatures(Goal):
    """Make encoders see `targets` in place of `clean` or, without targets, lose sight of `clean`.

    Judged on the cosine of pooled features, averaged over the encoders: nearer to the target than to the
    clean image or, untargeted, under `far` from the clean image.
    """

    encoders: Sequence[Encoder]
    clean: Tensor
    targets: Tensor | None = None
    """[B,3,H,W], in any size."""
    far: float = 0.5

    def __post_init__(self) -> None:
        if not self.encoders:
            raise UsageError("a feature attack needs at least one encoder")
        if self.targets is not None and len(self.targets) != len(self.clean):
            raise UsageError(f"got {len(self.targets)} targets for {len(self.clean)} images")

    @property
    def reference(self) -> Tensor:
        """The images that the attack moves towards or, untargeted, away from."""
        return self.clean if self.targets is None else self.targets

    @property
    def sign(self) -> int:
        """1 where likeness to `reference` is wanted, else -1."""
        return -1 if self.targets is None else 1

    @property
    def flat_at_clean(self) -> bool:
        return self.targets is None

    @cached_property
    def reference_features(self) -> list[Features]:
        return self.encode(self.reference)

    @cached_property
    def clean_features(self) -> list[Features]:
        return self.reference_features if self.targets is None else self.encode(self.clean)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> list[Features]:
        return [encoder(pixels) for encoder in self.encoders]

    def __call__(self, pixels: Tensor) -> Progress:
        return self._progress(*self._cosines(pixels))

    def take(self, rows: Tensor) -> Self:
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, clean=self.clean[rows], targets=targets)

    def judge(self, pixels: Tensor) -> Ruling:
        to_clean, to_reference = self._cosines(pixels)
        details = {"cosine_to_clean": to_clean.tolist()}
        if self.targets is not None:
            details["cosine_to_target"] = to_reference.tolist()
        return Ruling(self._progress(to_clean, to_reference).margin > 0, details)

    def _progress(self, to_clean: Tensor, to_reference: Tensor) -> Progress:
        gain = self.sign * to_reference
        return Progress(gain, (self.far if self.targets is None else to_reference) - to_clean, gain)

    def _cosines(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        seen = [encoder(pixels).pooled for encoder in self.encoders]

        def mean_cosine(others: list[Features]) -> Tensor:
            pairs = zip(seen, others, strict=True)
            return torch.stack([cosine_similarity(ours, other.pooled) for ours, other in pairs]).mean(dim=0)

        return mean_cosine(self.clean_features), mean_cosine(self.reference_features)
