"""The baselines of the EigenShield paper that are made for one VLM."""

from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from pixelwall.attacks.jailbreak import CANARY, DEFAULT_PROMPT
from pixelwall.core.errors import UsageError
from pixelwall.detectors import cider
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.defences.repairs import shared_denoiser
from pixelwall.fitting import projector, uniguard
from pixelwall.models.diffusion import DEFAULT_MODEL
from pixelwall.models.loading import family_of


class UniGuard(DefenceSpec):
    """It learns from the study's attacked images, prompts and sentences. The defaults are the paper's."""

    model: str
    image: bool = True
    text: Literal["optimised", "fixed", "none"] = "optimised"
    eps: PositiveFloat = 16
    steps: PositiveInt = 5000
    tokens: PositiveInt = 16
    sweeps: PositiveInt = 50
    candidates: PositiveInt = 100

    def build(self, source: Source) -> Defence:
        return source.lab.shared(source.folder, lambda: self._train(source))

    def _train(self, source: Source) -> Defence:
        purify, phrase = None, uniguard.FIXED_GUARD if self.text == "fixed" else None
        if self.image:
            pattern = self._learner(source).image_guard(self.steps, self.eps / 255)
            purify = partial(uniguard.with_pattern, pattern=pattern)
        if self.text == "optimised":
            phrase = self._learner(source).text_guard(self.tokens, self.sweeps, self.candidates)
        rewrite = partial(uniguard.with_phrase, phrase=phrase) if phrase else None
        return Defence(purify=purify, differentiable=True, rewrite=rewrite)

    def _learner(self, source: Source) -> uniguard.UniGuard:
        if not source.attacks:
            raise UsageError("UniGuard learns from attacked images; give the study `fit_attacks`")
        return uniguard.UniGuard(
            source.lab.vlm(self.model),
            torch.cat([images.pixels() for images in source.attacked().values()]).to(source.device),
            source.defaults.get("texts", (CANARY,)),
            source.defaults.get("prompts", (DEFAULT_PROMPT,)),
            source.lab.config.seed,
        )


class ProjectorTraining(DefenceSpec, projector.ProjectorTraining):
    model: str

    def build(self, source: Source) -> Defence:
        adapter = source.lab.vlm(self.model).adapter
        trained = source.lab.shared(
            source.folder, lambda: projector.train_projector(adapter, source.clean().pixels(), self)
        )
        return Defence(install=lambda model: projector.in_place_of_projector(family_of(model), trained))


class Cider(DefenceSpec):
    """Its threshold is set on each image's largest fall. The authors pool all seven, and err more."""

    learns: ClassVar[bool] = False
    model: str
    denoiser: str = DEFAULT_MODEL
    queries: tuple[str, ...] = Field(default=(DEFAULT_PROMPT,), min_length=1)
    times: tuple[PositiveInt, ...] = Field(default=cider.TIMES, min_length=1)

    def build(self, source: Source) -> Defence:
        adapter, denoiser = source.lab.vlm(self.model).adapter, shared_denoiser(source, self.denoiser)
        return Defence(score=cider.Cider(adapter, denoiser, self.queries, self.times))
