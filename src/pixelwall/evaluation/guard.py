"""A defence fitted on one source, with its results cached. It is built only when one of them is missing."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from pixelwall.attacks import defence as attacker_view
from pixelwall.attacks.loop import gradient_of
from pixelwall.core.errors import DetectorError
from pixelwall.evaluation.cache import digest, identity, shipped_weights
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.samples import Images
from pixelwall.stats.calibration import calibrate, check_size, interpolated_quantile

if TYPE_CHECKING:
    from pixelwall.evaluation.lab import Lab


class Traits(NamedTuple):
    """What a report needs to know of a `Defence`."""

    detects: bool
    repairs: bool
    has_gradient: bool
    threshold: float | None
    fpr: float | None
    features: dict[str, list[int]]
    least_threshold: float | None = None


class Guard:
    key: str
    """Changes with the settings, and with all that the defence can learn from."""

    def __init__(
        self, lab: Lab, spec: DefenceSpec, data: str, attacks: Sequence[str], defaults: Mapping[str, Any]
    ) -> None:
        """`defaults` are the study's, for the attacks that it is fitted on."""
        self.lab, self.spec, self.calibration_data = lab, spec, data
        parts = [Guard(lab, lab.config.defences[name], data, attacks, defaults).key for name in spec.uses()]
        learned = []
        if spec.learns:
            made = {
                name: lab.config.attacks[name].with_defaults(defaults) for name in lab.made(data, attacks)
            }
            data_sets = [lab.data(name).learned_from for name in (data, *spec.reads())]
            learned = [data_sets, list(attacks), identity(made)]
        weights = spec.uses_shipped_weights and shipped_weights()
        self.key = digest(identity(spec), weights, lab.config.seed, parts, learned)
        self.source = Source(lab, data, tuple(attacks), lab.cache.place("defences", self.key), defaults)

    @cached_property
    def defence(self) -> Defence:
        if self.spec.learns:
            return self._build()
        return self.lab.shared(("defence", self.key), self._build)

    def _build(self) -> Defence:
        self.source.folder.mkdir(parents=True, exist_ok=True)
        with self.lab.seeded():
            return self.spec.build(self.source)

    @cached_property
    def traits(self) -> Traits:
        def describe() -> Traits:
            built = self.defence
            features = {name: list(indices) for name, indices in built.features.items()}
            has_gradient = built.soft_score is not None
            return Traits(
                built.score is not None,
                built.repairs,
                has_gradient,
                built.threshold,
                built.fpr,
                features,
                built.least_threshold,
            )

        return Traits(*self.lab.cache.value("traits", self.key, describe))

    @property
    def can_be_adapted_to(self) -> bool:
        return self.traits.has_gradient or not self.traits.detects

    @property
    def fpr(self) -> float | None:
        """The false-alarm rate that the threshold was set for."""
        return self.lab.config.fpr if self.traits.threshold is None else self.traits.fpr

    @cached_property
    def threshold(self) -> float:
        if self.traits.threshold is not None:
            return self.traits.threshold
        config, clean = self.lab.config, self.lab.data(self.calibration_data).clean("calibrate")
        if config.threshold == "interpolated":
            return interpolated_quantile(self.scores(clean), config.fpr)
        check_size(len(clean), config.fpr)
        threshold, floor = calibrate(self.scores(clean), config.fpr).threshold, self.traits.least_threshold
        return threshold if floor is None else max(threshold, floor)

    @property
    def calibrated_key(self) -> list[Any]:
        return [self.key, self.threshold if self.traits.detects else None]

    def scores(self, images: Images) -> list[float]:
        @torch.no_grad()
        def compute() -> list[float]:
            if self.defence.score_images is not None:
                return _finite(self.defence.score_images(images))
            batches = self.lab.track(list(images.batches(self.lab.batch_size)), "Scoring")
            with self.lab.seeded():
                return [each for batch in batches for each in self.score(batch.pixels().to(self.lab.device))]

        return self.lab.cache.value("scores", [self.key, images.digests], compute)

    def score(self, pixels: Tensor) -> list[float]:
        if self.defence.score is None:
            raise DetectorError("this defence has no detector")
        return _finite(self.defence.score(pixels))

    def as_attacker_sees_it(self) -> attacker_view.Defence:
        """Behind a detector only flagged images are repaired, so an attacker need only pass the detector."""
        built = self.defence
        soft, real = built.soft_score, built.quick_score or built.score
        if soft is None or real is None:
            return attacker_view.Defence(purify=built.purify, differentiable=built.differentiable)
        threshold = self.threshold
        return attacker_view.Defence(
            soft_margin=lambda pixels: soft(pixels) - threshold,
            flags=lambda pixels: ~(real(pixels) <= threshold),
        )

    def obstacles(self, images: Images) -> dict[str, bool]:
        """Whether an adaptive attack's gradient is `flat`, and whether the repair is `random`."""

        def probe() -> dict[str, bool]:
            view, pixels = self.as_attacker_sees_it(), next(images.batches(2)).pixels().to(self.lab.device)
            objective = view.soft_margin or (lambda trial: view.purified(trial).square().flatten(1).sum(1))
            slopes = gradient_of(objective, pixels).flatten(1)
            with torch.no_grad(), self.lab.seeded():
                random = not torch.allclose(view.purified(pixels), view.purified(pixels), atol=1 / 255)
            return {"flat": not bool(slopes.isfinite().all() & slopes.any(dim=1).all()), "random": random}

        return self.lab.cache.value("obstacles", [self.key, images.digests], probe)


def _finite(scores: Tensor) -> list[float]:
    values = scores.float().tolist()
    if not all(map(math.isfinite, values)):
        raise DetectorError("a detector gave a score that is not a number")
    return values
