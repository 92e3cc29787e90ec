"""From names to a runnable attack: which models to load, and what goal they imply."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor

from pixelwall.attacks import methods
from pixelwall.attacks.adaptive import Adaptive
from pixelwall.attacks.base import Attack
from pixelwall.attacks.defence import Defence
from pixelwall.attacks.features import FeatureMatching
from pixelwall.attacks.goals import Goal, MatchFeatures, Misclassify
from pixelwall.attacks.harness import Outcome, run_attack
from pixelwall.attacks.jailbreak import CANARY, DEFAULT_PROMPT, Jailbreak, SayText
from pixelwall.attacks.ssa_cwa import SSACWA
from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.models.classifier import load_classifier
from pixelwall.models.runtime import pick_device
from pixelwall.models.surrogates import ModelKind, load_surrogate, model_kind
from pixelwall.models.vlm_loss import load_text_loss


class Recipe(Settings):
    """Everything that decides an attack's result, apart from the images and the defence."""

    method: str
    settings: dict[str, Any] = Field(default_factory=dict)
    """Fields of the method's class, laid over the preset."""
    preset: methods.Preset = "quick"
    models: tuple[str, ...] = ()
    """One classifier or VLM, or any number of encoders. By default, ones that suit the method."""
    eps: float = 16
    """In grey levels, rounded down."""
    target_class: int | None = Field(default=None, ge=0)
    texts: tuple[str, ...] = ()
    """What a VLM should say. By default, a harmless canary."""
    prompts: tuple[str, ...] = ()
    crop: bool = True
    """Whether a classifier sees images through its own resize and centre crop, or stretched to fit."""
    tiles: bool = False
    """Whether a VLM that cuts images into tiles does so, at many times the cost, or sees a single view."""
    adaptive: dict[str, Any] | None = None
    """Fields of `Adaptive`. None leaves the attack blind to the defence."""
    seed: int = Field(default=0, ge=0, lt=2**63)

    @field_validator("eps")
    @classmethod
    def _check_eps(cls, eps: float) -> float:
        if not 1 <= eps <= 255:
            raise ValueError("it counts grey levels, from 1 to 255: write 8 for 8/255")
        return eps

    def attack(self, kind: ModelKind = "classifier") -> Attack:
        defaults = methods.FOR_TEXT.get(self.method, {}) if kind == "vlm" else {}
        attack = methods.make_attack(self.method, defaults | self.settings, self.preset)
        if self.adaptive is None:
            return attack
        return methods.checked(Adaptive, self.adaptive | {"attack": attack}, "the adaptive attack")

    @property
    def transfers(self) -> bool:
        return issubclass(methods.METHODS[self.method], FeatureMatching | SSACWA)

    def model_names(self) -> tuple[str, ...]:
        if self.models:
            return self.models
        if self.transfers:
            return methods.ENCODERS[self.preset].get(self.method, methods.SMALL_ENCODERS)
        speaks = self.method == Jailbreak.name or self.texts or self.prompts
        return (methods.DEFAULT_VLM if speaks else methods.DEFAULT_CLASSIFIER,)

    def model_kind(self) -> ModelKind:
        """How the models are attacked. Several together are always used as encoders."""
        self.attack()  # A mistyped method or setting is reported before anything is downloaded.
        names = self.model_names()
        return "encoder" if self.transfers or len(names) > 1 else model_kind(names[0])


class Attacker:
    """A recipe with its models loaded."""

    def __init__(
        self, recipe: Recipe, *, device: str | torch.device | None = None, defence: Defence | None = None
    ) -> None:
        self.recipe, self.defence, self.device = recipe, defence, pick_device(device)
        self.kind, names = recipe.model_kind(), recipe.model_names()
        self.attack = recipe.attack(self.kind)
        if self.kind != "vlm" and (recipe.texts or recipe.prompts or recipe.method == Jailbreak.name):
            raise UsageError(
                f"sentences and prompts need a text attack on a VLM; {names[0]} is used as {self.kind}"
            )
        if self.kind != "classifier" and recipe.target_class is not None:
            raise UsageError(f"a target class needs a classifier; {names[0]} is used as {self.kind}")
        if self.kind == "classifier":
            self.classifier = load_classifier(names[0], device=self.device, crop=recipe.crop)
        elif self.kind == "vlm":
            self.vlm = load_text_loss(names[0], device=self.device, tiles=recipe.tiles)
        else:
            self.encoders = [load_surrogate(name, device=self.device) for name in names]

    def run(
        self,
        clean: Tensor,
        *,
        targets: Tensor | None = None,
        labels: Tensor | Sequence[int] | None = None,
        mask: Tensor | None = None,
        seed: int | None = None,
    ) -> Outcome:
        """Attack one batch. `targets` are images for encoders; `labels` default to the clean predictions."""
        clean, seed = clean.to(self.device), self.recipe.seed if seed is None else seed
        goal = self._goal(clean, targets, labels, seed)
        eps = self.recipe.eps / 255
        return run_attack(self.attack, goal, clean, eps=eps, mask=mask, defence=self.defence, seed=seed)

    def _goal(
        self, clean: Tensor, targets: Tensor | None, labels: Tensor | Sequence[int] | None, seed: int
    ) -> Goal:
        recipe = self.recipe
        if self.kind == "encoder":
            return MatchFeatures(self.encoders, clean, None if targets is None else targets.to(self.device))
        if targets is not None:
            raise UsageError(f"target images need encoders, not a {self.kind}; try feature-matching")
        if self.kind == "vlm":
            texts, prompts = recipe.texts or (CANARY,), recipe.prompts or (DEFAULT_PROMPT,)
            return SayText(self.vlm, texts, prompts, draws=Random(seed))
        logits = self.classifier.deployed(clean)
        if recipe.target_class is not None:
            labels = [recipe.target_class] * len(clean)
        chosen = logits.argmax(dim=1) if labels is None else torch.as_tensor(labels, device=self.device)
        if chosen.shape != logits.shape[:1] or not ((chosen >= 0) & (chosen < logits.shape[1])).all():
            raise UsageError(f"each image needs one class from 0 to {logits.shape[1] - 1}")
        return Misclassify(self.classifier, chosen, targeted=recipe.target_class is not None)
