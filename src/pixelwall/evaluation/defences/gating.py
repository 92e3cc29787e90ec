"""Attention gating's detector and gates, and its baselines. Those with equal `fit` share their attacks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from pixelwall.core.errors import UsageError
from pixelwall.detectors import gates
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.lab import Lab
from pixelwall.fitting.gating.recipe import GatingFit, GatingSettings
from pixelwall.fitting.gating.training import GateSettings, Routing, fine_tuned
from pixelwall.models.adapter import Adapter
from pixelwall.models.calls import Call, intercept, release
from pixelwall.models.loading import family_of
from pixelwall.models.vit import class_tokens
from pixelwall.repair import shift


def shared_fit(lab: Lab, model: str, data: str, settings: GatingSettings) -> GatingFit:
    def make() -> GatingFit:
        return GatingFit(
            lab.adapter(model), lab.data(data).clean("fit").pictures(), settings, lab.config.seed
        )

    return lab.shared(("gating", model, data, settings), make)


class _Gating(DefenceSpec):
    model: str | None = None
    """By default, the study's."""
    fit: GatingSettings = GatingSettings()

    def fitting(self, source: Source) -> GatingFit:
        if not (models := [self.model] if self.model else source.defaults.get("models")):
            raise UsageError("an attention-gating defence needs a `model` in this kind of study")
        return shared_fit(source.lab, models[0], source.data, self.fit)


class ClsDetector(_Gating):
    last: bool = False
    """Read the last block, as the paper also tries."""

    def build(self, source: Source) -> Defence:
        fit = self.fitting(source)
        scorer = source.lab.shared((fit, self), lambda: fit.detector(last=self.last))
        block = scorer.config.block

        def score(pixels: Tensor) -> Tensor:
            tokens = class_tokens(fit.adapter, {"pixel_values": fit.network.normalise(pixels)}, [block])
            return scorer.log_odds(tokens[block])

        return Defence(score=score, soft_score=score)


class Gates(_Gating):
    gates: GateSettings = GateSettings()
    routing: Routing = "diagnosed"
    """The controls are a `single` gate, and gates trained on `shuffled` clusters."""

    def build(self, source: Source) -> Defence:
        fit = self.fitting(source)
        trained = source.lab.shared((fit, self), lambda: fit.gates(self.gates, self.routing))
        return Defence(install=partial(_gating_every_image, trained, fit.adapter))


class FineTuned(_Gating):
    epochs: PositiveFloat = 4

    def build(self, source: Source) -> Defence:
        fit = self.fitting(source)
        tuned = source.lab.shared(
            (fit, self), lambda: fine_tuned(fit.network, fit.examples, self.epochs, fit.observer)
        )
        return Defence(install=partial(_with_weights, tuned))


class Shift(DefenceSpec):
    learns: ClassVar[bool] = False
    offset: NonNegativeInt = shift.Shift.offset
    quality: int = Field(default=shift.Shift.quality, ge=1, le=100)

    def build(self, source: Source) -> Defence:
        return Defence(purify=shift.Shift(self.offset, self.quality))


@contextmanager
def _gating_every_image(trained: gates.Gates, fitted_on: Adapter, model: nn.Module) -> Iterator[None]:
    adapter = Adapter(family_of(model), fitted_on.preprocessing, fitted_on.name)

    def handle(call: Call) -> Any:
        with trained.attached(adapter, call.inputs, range(len(call.inputs["pixel_values"]))):
            return call.proceed(call.inputs)

    intercept(adapter.family, handle)
    try:
        yield
    finally:
        release(adapter.family, handle)


@contextmanager
def _with_weights(tuned: nn.Module, model: nn.Module) -> Iterator[None]:
    usual = copy.deepcopy(model.state_dict())
    model.load_state_dict(tuned.state_dict())
    try:
        yield
    finally:
        model.load_state_dict(usual)
