"""The self-made attacks that the shipped detector trains on.

Spectrum simulation (SSA-CWA), FOA's transport loss, APGD, CW and Square are left out on purpose, and so
is ViT-B/16, so that results on them measure unseen attacks.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pixelwall.attacks.base import Attack
from pixelwall.attacks.crops import random_boxes, resized_crops
from pixelwall.attacks.features import FeatureMatching, MAttack
from pixelwall.attacks.goals import Goal, MatchFeatures, Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.loop import Update
from pixelwall.attacks.pgd import PGD
from pixelwall.fitting.distortions import log_uniform, pick
from pixelwall.fitting.shipped import patches
from pixelwall.fitting.shipped.pool import CleanPool
from pixelwall.models.surrogates import Surrogate, load_surrogate

ENCODERS = (
    "timm/vit_base_patch32_clip_224.openai",
    "facebook/dinov2-small",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
CLASSIFIERS = (
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
)
CLIPS = ("timm/vit_base_patch32_clip_224.openai", "timm/vit_base_patch16_clip_224.openai")
FAMILIES = (
    "crops",
    "features",
    "classifier",
    "crops",
    "patch",
    "features",
    "classifier",
    "crops",
    "classifier",
)
"""Batches cycle through these; every `NOISE_EVERY`-th is an unbounded attack instead."""
NOISE_EVERY = 50
REFEREE_FAMILIES = {"transfer": (16,), "faint": (2, 3, 4, 4, 4, 6), "smooth": (4, 6, 8, 12, 16, 16)}
"""Attacks that only the referee learns from, with the eps of each."""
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
        self.classifiers = [load_surrogate(name, device=device) for name in CLASSIFIERS]
        self.encoders = [
            *(load_surrogate(name, device=device, size=224) for name in ENCODERS),
            *self.classifiers,
        ]

    def make(self, family: str, rng: Generator, count: int) -> Shard:
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**32)))
        if family == "patch":
            return {"patch": self._patches(rng, generator, count)}
        if family == "noise":
            start = torch.randint(256, (count, 3, 224, 224), generator=generator, device=self.device) / 255
            goal = MatchFeatures(self.classifiers[:1], start, self._crops(rng, count, 224, photo=True))
            attack = FeatureMatching(
                steps=self._steps(rng, 40, 100), step_size=tuple(rng.integers(1, 9, count) / 255)
            )
            return {"noise": run_attack(attack, goal, start, eps=1.0, seed=generator).levels.cpu()}
        if family in REFEREE_FAMILIES:
            clean = self._crops(rng, count, 224, photo=family == "transfer" or rng.random() < 0.8)
            eps = rng.choice(REFEREE_FAMILIES[family], count)
            plans = {"transfer": self._transfer, "faint": self._faint, "smooth": self._smooth}
            return _shard(*plans[family](rng, generator, clean, eps), clean, eps, generator)
        # Attacks made at another size than the model's leave a coarser or finer grain.
        side = pick(rng, (224, 299, 448, 512), (15, 2, 2, 1))
        count = count if side < 448 else max(1, count // 2)
        clean = self._crops(rng, count, side, photo=rng.random() < 0.5)
        weights = (0, 1, 3, 2, 12, 1, 0.3) if family == "crops" else (1.5, 4, 5, 1, 4, 1, 0.3)
        eps = np.array([pick(rng, (2, 4, 8, 12, 16, 32, 64), weights) for _ in range(count)])
        plan = (
            self._on_classifier
            if family == "classifier"
            else partial(self._on_features, crops=family == "crops")
        )
        return _shard(*plan(rng, generator, clean, eps), clean, eps, generator)

    def _transfer(
        self, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray
    ) -> tuple[Attack, Goal]:
        """M-Attack on CLIP, as it is used against closed models."""
        attack = MAttack(
            steps=self._steps(rng, 45, 90),
            take_turns=True,
            target_crops=3,
            step_size=rng.uniform(1.5, 3) / 255,
            update=pick(rng, _UPDATES[:2], (2, 1)),
            decay=0.5,
        )
        targets = self._crops(rng, len(clean), 224, photo=True)
        return attack, MatchFeatures(self._clips[: pick(rng, (1, 2))], clean, targets)

    def _faint(
        self, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray
    ) -> tuple[Attack, Goal]:
        """A few steps on one model, which is all that a white-box attack needs."""
        steps = pick(rng, (1, self._steps(rng, 4, 16)), (1, 4))
        schedule = self._schedule(rng, steps, eps)
        if rng.random() < 0.3:
            (encoder,) = self._some(rng, [*self._clips, self.encoders[1]], (1, 1, 1), 1)
            targets = self._crops(rng, len(clean), 224, photo=True)
            return FeatureMatching(**schedule), MatchFeatures([encoder], clean, targets)
        model = _ensemble(self._some(rng, self.classifiers, (5, 2, 1, 1), 1))
        with torch.no_grad():
            return PGD(**schedule), Misclassify(model, model(clean).argmax(1))

    def _smooth(
        self, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray
    ) -> tuple[Attack, Goal]:
        """Coarser than a ViT's attacks: made on a convolutional net, or with a blurred gradient."""
        passes = pick(rng, (0, 1, 3, 6, 12), (3, 1, 1, 1, 1))
        model = _ensemble(self._some(rng, self.classifiers, (passes, 0, 6, 3), 1))
        schedule = self._schedule(rng, pick(rng, (1, self._steps(rng, 3, 10)), (1, 4)), eps)
        with torch.no_grad():
            labels = model(clean).argmax(1)
        return PGD(**schedule), Misclassify(_through(partial(_blurred_gradient, passes), model), labels)

    def _on_features(
        self, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray, *, crops: bool
    ) -> tuple[Attack, Goal]:
        encoders = self._some(rng, self.encoders, (6, 6, 4, 4, 2, 1, 1), pick(rng, (1, 2, 3), (5, 4, 0.5)))
        targets = self._crops(rng, len(clean), 224, photo=True) if rng.random() < 0.7 else None
        steps = self._steps(rng, 40, 200) if crops else self._steps(rng, 6, 110)
        attack = FeatureMatching(
            crop=pick(rng, ((0.5, 0.9), (0.5, 0.9), (0.2, 0.6), (0.85, 1.0))) if crops else None,
            features="tokens" if rng.random() < 0.25 else "pooled",
            **self._schedule(rng, steps, eps),
        )
        if rng.random() < 0.25:
            noisy = [_through(partial(_noised, generator), encoder) for encoder in encoders]
            return attack, MatchFeatures(noisy, clean, targets)
        return attack, MatchFeatures(encoders, clean, targets)

    def _on_classifier(
        self, rng: Generator, generator: torch.Generator, clean: Tensor, eps: np.ndarray
    ) -> tuple[Attack, Goal]:
        model = _ensemble(self._some(rng, self.classifiers, (3, 2, 2, 2), pick(rng, (1, 1, 2))))
        steps = pick(rng, (1, self._steps(rng, 4, 50)), (1, 5))
        targeted = steps > 5 and rng.random() < 0.4
        with torch.no_grad():
            labels = self._classes(generator, len(clean)) if targeted else model(clean).argmax(1)
        if steps > 1 and rng.random() < 0.3:
            model = _through(
                lambda x: resized_crops(random_boxes(x, (0.7, 1.0), generator), x, (224, 224)), model
            )
        return PGD(**self._schedule(rng, steps, eps)), Misclassify(model, labels, targeted)

    def _patches(self, rng: Generator, generator: torch.Generator, count: int) -> Tensor:
        models = self._some(rng, self._patch_models, list(patches.MODELS.values()), pick(rng, (1, 2), (3, 2)))
        photos = self._crops(rng, count, patches.SCENE, photo=True)
        return patches.make_patches(models, photos, self._steps(rng, 150, 450), rng, generator)

    @cached_property
    def _clips(self) -> list[Surrogate]:
        return [load_surrogate(name, device=self.device) for name in CLIPS]

    @cached_property
    def _patch_models(self) -> list[Surrogate]:
        return [load_surrogate(name, device=self.device, size=patches.SCENE) for name in patches.MODELS]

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

    @staticmethod
    def _some(
        rng: Generator, models: Sequence[Surrogate], weights: Sequence[float], count: int
    ) -> list[Surrogate]:
        chosen = rng.choice(len(models), count, replace=False, p=np.divide(weights, sum(weights)))
        return [models[index] for index in chosen.tolist()]


def _shard(attack: Attack, goal: Goal, clean: Tensor, eps: np.ndarray, generator: torch.Generator) -> Shard:
    outcome = run_attack(attack, goal, clean, eps=(eps / 255).tolist(), seed=generator)
    levels = (clean * 255).round().byte()
    return {"clean": levels.cpu(), "attacked": outcome.levels.cpu(), "eps": torch.tensor(eps).byte()}


def _through[T](first: Callable[[Tensor], Tensor], then: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    return lambda pixels: then(first(pixels))


def _ensemble(models: Sequence[Surrogate]) -> Callable[[Tensor], Tensor]:
    return lambda pixels: torch.stack([model.logits(pixels).log_softmax(1) for model in models]).mean(0)


def _blurred_gradient(passes: int, pixels: Tensor) -> Tensor:
    """The same pixels with a smoother gradient, as translation-invariant attacks use."""
    blurred = pixels
    for _ in range(passes):
        blurred = functional.avg_pool2d(blurred, 3, 1, 1)
    return pixels.detach() + (blurred - blurred.detach())


def _noised(generator: torch.Generator, pixels: Tensor) -> Tensor:
    """Attacks that must survive noise and faded colour come out smoother and greyer."""
    pixels = pixels.lerp(pixels.mean(1, keepdim=True), 0.5)
    return pixels + 0.04 * torch.randn(pixels.shape, generator=generator, device=pixels.device)
