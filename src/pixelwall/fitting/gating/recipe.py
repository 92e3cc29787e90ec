"""`fit --method attention-gating`: from clean pictures to a detector's parts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from PIL import Image
from pydantic import Field, NonNegativeInt

from pixelwall.core.errors import UsageError
from pixelwall.detectors.cls import ClsScorer
from pixelwall.detectors.diagnoser import Diagnoser
from pixelwall.detectors.gates import Gates
from pixelwall.fitting.gating.examples import Examples, ExampleSettings, make_examples
from pixelwall.fitting.gating.heads import (
    Inspected,
    fit_detector,
    fit_diagnoser,
    inspect_examples,
    inspect_levels,
)
from pixelwall.fitting.gating.training import GateSettings, GateTrainer, Routing
from pixelwall.fitting.observer import Observer
from pixelwall.images.load import ImageSource
from pixelwall.models.adapter import Adapter
from pixelwall.models.vit import class_layer, class_tokens, last_block, middle_block, network_of

CPU_CROPS = 256
"""What `fit` attacks by default without a GPU."""


class GatingSettings(ExampleSettings):
    block: NonNegativeInt | None = None
    """Whose class token the diagnoser reads, counted from zero. By default, the one at half depth."""
    clusters: int = Field(default=3, ge=1, le=16)


class GatingFit:
    """The stages of one fit. Each is run when first needed, so that variants can share the costly ones."""

    def __init__(
        self,
        adapter: Adapter,
        pictures: Iterable[Image.Image],
        settings: GatingSettings,
        seed: int = 0,
        observer: Observer | None = None,
    ) -> None:
        self.adapter, self.settings, self.seed, self.observer = (
            adapter,
            settings,
            seed,
            observer or Observer(),
        )
        self.network = network_of(adapter)
        self.block = middle_block(adapter.family) if settings.block is None else settings.block
        adapter.family.point(class_layer(self.block))
        if settings.crops < 2 * settings.clusters:
            raise UsageError(f"{settings.clusters} clusters need at least {2 * settings.clusters} attacks")
        self._pictures = pictures
        self._single_gates: dict[GateSettings, Gates] = {}

    @cached_property
    def examples(self) -> Examples:
        pictures = [_reduced(picture, 2 * max(self.network.size)) for picture in self._pictures]
        if not pictures:
            raise UsageError("none of the clean images can be read")
        return make_examples(self.network, pictures, self.settings, self.seed, self.observer)

    @cached_property
    def seen(self) -> Inspected:
        return inspect_examples(self.adapter, self.examples, [self.block])

    @cached_property
    def diagnoser(self) -> Diagnoser:
        with self.seeded():
            return fit_diagnoser(self.seen, self.block, self.settings.clusters, self.seed % 2**32)

    @cached_property
    def _trainer(self) -> GateTrainer:
        return GateTrainer(self.adapter, self.examples, self.seen, self.observer)

    def detector(self, *, last: bool = False, attacked: Iterable[Image.Image] = ()) -> ClsScorer:
        """On the diagnoser's block or the `last`. `attacked` pictures join the attacks made here."""
        block = last_block(self.adapter.family) if last else self.block
        with torch.no_grad():
            given = [
                class_tokens(self.adapter, self.adapter.inputs([each]), [block])[block] for each in attacked
            ]
        with self.seeded():
            return fit_detector(self.seen, block, given)

    def gates(self, settings: GateSettings, routing: Routing = "diagnosed") -> Gates:
        if settings.first_block > (last := last_block(self.adapter.family)):
            raise UsageError(f"cannot gate from block {settings.first_block}: the last is {last}")
        if settings not in self._single_gates:
            with self.seeded():
                self._single_gates[settings] = self._trainer.single_gate(self.diagnoser, settings)
        with self.seeded():
            return self._trainer.own_gates(self._single_gates[settings], settings, routing)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seeds torch's global generator, which initialises layers, and then puts it back."""
        device = self.adapter.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(self.seed)
            yield


def fit_parts(
    adapter: Adapter,
    clean: Sequence[ImageSource],
    attacked: Sequence[ImageSource],
    layers: Sequence[str],
    attacks: int | None,
    seed: int,
    observer: Observer,
) -> tuple[ClsScorer, Gates]:
    """`layers` may name the block that the detector and diagnoser read."""
    named = [re.fullmatch(r"vision\.([0-9]+)(\.cls)?", layer) for layer in layers]
    if len(named) > 1 or not all(named):
        raise UsageError(f"attention-gating reads one block, such as vision.{middle_block(adapter.family)}")
    settings = GatingSettings(
        crops=attacks or (CPU_CROPS if adapter.device.type == "cpu" else ExampleSettings().crops),
        block=next((int(match[1]) for match in named if match), None),
    )
    fit = GatingFit(adapter, observer.pictures(clean), settings, seed, observer)
    return fit.detector(attacked=observer.pictures(attacked)).cpu(), fit.gates(GateSettings()).cpu()


def fresh_scores(
    adapter: Adapter, scorer: ClsScorer, clean: Sequence[ImageSource], seed: int, observer: Observer
) -> list[float]:
    """Of one attacked crop an image. They skip the model's preprocessing, whose crop would blunt them."""
    settings = GatingSettings(crops=len(clean), clusters=1)
    attacked = GatingFit(adapter, observer.pictures(clean), settings, seed, observer).examples.attacked
    tokens = inspect_levels(adapter, attacked, [scorer.config.block]).summaries[scorer.config.block]
    return scorer.log_odds(tokens.cpu()).tolist()


def _reduced(picture: Image.Image, side: int) -> Image.Image:
    """Hundreds of photos at full size would not fit in memory."""
    return picture.reduce(factor) if (factor := min(picture.size) // side) > 1 else picture
