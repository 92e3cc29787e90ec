"""The self-made attacks that the shipped detector trains on.

Spectrum simulation (SSA-CWA), FOA's transport loss, APGD, CW and Square are left out on purpose, and so
is ViT-B/16, so that results on them measure unseen attacks.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pixelwall.attacks.base import Attack
from pixelwall.attacks.crops import random_boxes, resized_crops
from pixelwall.attacks.features import FeatureMatching, MAttack
from pixelwall.attacks.goals import Encoder, Goal, MatchFeatures, Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.loop import Update
from pixelwall.attacks.pgd import PGD
from pixelwall.fitting.distortions import log_uniform, pick
from pixelwall.fitting.shipped import patches
from pixelwall.fitting.shipped.pool import CleanPool
from pixelwall.models.surrogates import Surrogate, load_surrogate

T = TypeVar("T")

LARGE_ENCODERS = {
    "timm/vit_base_patch16_clip_224.openai": 6,
    "timm/vit_base_patch32_clip_224.openai": 6,
    "google/siglip-base-patch16-224": 2,
    "timm/vit_large_patch14_clip_224.openai": 0.8,
}
"""With how often each is attacked, as in the tables below."""
CLASSIFIERS = {
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": 5,
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": 2,
    "timm/resnet18.a1_in1k": 1,
    "timm/resnet50.a1_in1k": 1,
    "timm/resnet50.tv_in1k": 1.5,
    "timm/convnext_tiny.fb_in22k_ft_in1k": 1.5,
}
SMALL_ENCODERS = {"facebook/dinov2-small": 9, "timm/vit_base_patch32_clip_224.openai": 5} | CLASSIFIERS
FAMILIES = (
    "transfer",
    "features",
    "classifier",
    "crops",
    "patch",
    "classifier",
    "transfer",
    "features",
    "classifier",
)
"""Batches cycle through these; every `NOISE_EVERY`-th is an unbounded attack instead.

`transfer` is M-Attack on large encoders, as used against closed models, and `crops` the same on small ones.
"""
NOISE_EVERY = 50
_CROPPED = ("transfer", "crops")
_CLASSES = 1000
_UPDATES: tuple[Update, ...] = ("sign", "momentum", "raw-momentum", "adam")

Shard = dict[str, Tensor]
"""uint8: `clean` and `attacked` [n, 3, side, side] with `eps` [n] in grey levels; or `patch`; or `noise`."""


def family_of(index: int) -> str:
    return "noise" if index % NOISE_EVERY == NOISE_EVERY // 10 else FAMILIES[index % len(FAMILIES)]


class AttackMix:
    def __init__(self, pool: CleanPool, device: torch.device, effort: float) -> None:
        """`effort` scales every attack's number of steps."""
        self.pool, self.device, self.effort = pool, device, effort
        self._surrogate = cache(partial(load_surrogate, device=device))

    def make(self, family: str, rng: Generator, count: int) -> Shard:
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**32)))
        if family == "patch":
            return {"patch": self._patches(rng, generator, count)}
        if family == "noise":
            start = torch.randint(256, (count, 3, 224, 224), generator=generator, device=self.device) / 255
            goal = MatchFeatures(
                self._some(rng, SMALL_ENCODERS, 1), start, self._crops(rng, count, 224, photo=True)
            )
            attack = FeatureMatching(
                steps=self._steps(rng, 40, 100), step_size=(rng.integers(1, 9, count) / 255).tolist()
            )
            return {"noise": run_attack(attack, goal, start, eps=1.0, seed=generator).levels.cpu()}
        # Attacks made at another size than the model's leave a coarser or finer grain.
        side = pick(rng, (224, 299, 448, 512), (15, 2, 2, 1))
        count = count if side < 448 else max(1, count // 2)
        clean = self._crops(rng, count, side, photo=rng.random() < 0.5)
        weights = (0, 0.7, 2.5, 2, 13, 1, 0.3) if family in _CROPPED else (1, 5, 5, 1, 3.5, 0.7, 0.3)
        eps = np.array([pick(rng, (2, 4, 8, 12, 16, 32, 64), weights) for _ in range(count)])
        plan = self._on_classifier if family == "classifier" else partial(self._on_features, family)
        outcome = run_attack(
            *plan(rng, generator, clean, eps), clean, eps=(eps / 255).tolist(), seed=generator
        )
        levels = (clean * 255).round().byte()
        return {"clean": levels.cpu(), "attacked": outcome.levels.cpu(), "eps": torch.tensor(eps).byte()}

    def _on_features(
        self, family: str, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray
    ) -> tuple[Attack, Goal]:
        large = family == "transfer" or (family == "features" and rng.random() < 0.5)
        count = pick(rng, (1, 2, 3), (2, 5, 2) if family == "transfer" else (6, 3, 0))
        encoders: Sequence[Encoder] = self._some(rng, LARGE_ENCODERS if large else SMALL_ENCODERS, count)
        targets = self._crops(rng, len(clean), 224, photo=True) if rng.random() < 0.8 else None
        steps = self._steps(rng, *{"transfer": (60, 300), "crops": (30, 160), "features": (6, 80)}[family])
        crop = pick(rng, ((0.5, 0.9), (0.2, 0.6), (0.85, 1.0)), (5, 1, 1)) if family in _CROPPED else None
        attack = MAttack(
            crop=crop,
            features="tokens" if rng.random() < (0.1 if crop else 0.3) else "pooled",
            take_turns=crop is not None,
            target_crops=pick(rng, (4, 0), (3, 1)) if crop else 0,
            **self._schedule(rng, steps, eps),
        )
        if rng.random() < 0.15:
            encoders = [_through(partial(_noised, generator), encoder) for encoder in encoders]
        return attack, MatchFeatures(encoders, clean, targets)

    def _on_classifier(
        self, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray
    ) -> tuple[Attack, Goal]:
        model = _ensemble(self._some(rng, CLASSIFIERS, pick(rng, (1, 1, 2))))
        steps = pick(rng, (1, self._steps(rng, 4, 50)), (1, 5))
        targeted = steps > 5 and rng.random() < 0.4
        with torch.no_grad():
            labels = self._classes(generator, len(clean)) if targeted else model(clean).argmax(1)
        if steps > 1 and rng.random() < 0.3:
            model = _through(
                lambda x: resized_crops(random_boxes(x, (0.7, 1.0), generator), x, (224, 224)), model
            )
        if rng.random() < 0.15:
            model = _through(partial(_smooth_gradient, pick(rng, (2, 4))), model)
        return PGD(**self._schedule(rng, steps, eps)), Misclassify(model, labels, targeted)

    def _patches(self, rng: Generator, generator: torch.Generator, count: int) -> Tensor:
        models = self._some(rng, patches.MODELS, pick(rng, (1, 2), (3, 2)), patches.SCENE)
        photos = self._crops(rng, count, patches.SCENE, photo=True)
        return patches.make_patches(models, photos, self._steps(rng, 150, 450), rng, generator)

    def _schedule(self, rng: Generator, steps: int, eps: np.ndarray) -> dict[str, Any]:
        """Steps from the usual one grey level up to a quarter of the budget, and enough to cross it."""
        sizes = np.where(
            rng.random(len(eps)) < 0.6, np.minimum(1, eps / 4), eps * rng.uniform(1 / 16, 1 / 4, len(eps))
        )
        return {
            "steps": steps,
            "step_size": (np.maximum(sizes, eps * min(1, 2 / steps)) / 255).tolist(),
            "update": pick(rng, _UPDATES, (5, 2.5, 1.5, 1.5)),
            "decay": pick(rng, (1.0, 0.9)),
            "random_start": steps > 9 and rng.random() < 0.3,
        }

    def _steps(self, rng: Generator, low: int, high: int) -> int:
        return max(1, round(self.effort * log_uniform(rng, low, high)))

    def _classes(self, generator: torch.Generator, count: int) -> Tensor:
        return torch.randint(_CLASSES, (count,), generator=generator, device=self.device)

    def _crops(self, rng: Generator, count: int, side: int, *, photo: bool) -> Tensor:
        crops = np.stack([np.asarray(self.pool.crop(rng, side, photo=photo)) for _ in range(count)])
        return torch.from_numpy(crops).to(self.device).permute(0, 3, 1, 2).contiguous() / 255

    def _some(
        self, rng: Generator, shares: Mapping[str, float], count: int, size: int = 224
    ) -> list[Surrogate]:
        chances = np.divide(list(shares.values()), sum(shares.values()))
        names = rng.choice(list(shares), min(count, len(shares)), replace=False, p=chances)
        return [self._surrogate(str(name), size=size) for name in names]


def _through(first: Callable[[Tensor], Tensor], then: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    return lambda pixels: then(first(pixels))


def _ensemble(models: Sequence[Surrogate]) -> Callable[[Tensor], Tensor]:
    return lambda pixels: torch.stack([model.logits(pixels).log_softmax(1) for model in models]).mean(0)


def _smooth_gradient(passes: int, pixels: Tensor) -> Tensor:
    """The same pixels with a blurred gradient, as translation-invariant attacks use."""
    blurred = pixels
    for _ in range(passes):
        blurred = functional.avg_pool2d(blurred, 3, 1, 1)
    return pixels.detach() + (blurred - blurred.detach())


def _noised(generator: torch.Generator, pixels: Tensor) -> Tensor:
    """Attacks that must survive noise and faded colour come out smoother and greyer."""
    pixels = pixels.lerp(pixels.mean(1, keepdim=True), 0.5)
    return pixels + 0.04 * torch.randn(pixels.shape, generator=generator, device=pixels.device)
