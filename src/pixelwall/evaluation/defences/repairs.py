"""The pixel repairs that need no fitting, alone or behind a detector as the product runs them."""

from dataclasses import replace
from typing import ClassVar, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.defences.firewall import SavedDetector
from pixelwall.firewall.repairer import Repairer
from pixelwall.firewall.standalone import Firewall
from pixelwall.models.diffusion import DEFAULT_MODEL, Denoiser
from pixelwall.repair import diffpure, filters, purifier
from pixelwall.repair.base import PixelRepair
from pixelwall.repair.dither import Dithered


def on_every_image(repair: PixelRepair) -> Defence:
    return Defence(purify=repair, differentiable=repair.differentiable)


def shared_denoiser(source: Source, name: str) -> Denoiser:
    return source.lab.shared(("denoiser", name), lambda: Denoiser(name, source.device))


class Purifier(DefenceSpec):
    learns: ClassVar[bool] = False
    path: str | None = None
    """A file of weights. By default, the shipped ones."""
    dither: bool = False
    """Run it under noise, as the default repair does."""
    bend: bool | None = None
    """With `dither`: always or never bend the picture. By default, unless the attack is strong."""

    def build(self, source: Source) -> Defence:
        net = purifier.Purifier.load(self.path or purifier.SHIPPED, source.device)
        return on_every_image(Dithered(net, self.bend) if self.dither else net)


class Blur(DefenceSpec):
    learns: ClassVar[bool] = False
    sigma: PositiveFloat = filters.Blur.sigma

    def build(self, source: Source) -> Defence:
        return on_every_image(filters.Blur(self.sigma))


class Jpeg(DefenceSpec):
    learns: ClassVar[bool] = False
    quality: int = Field(default=filters.Jpeg.quality, ge=1, le=100)

    def build(self, source: Source) -> Defence:
        return on_every_image(filters.Jpeg(self.quality))


class DiffPure(DefenceSpec):
    learns: ClassVar[bool] = False
    model: str = DEFAULT_MODEL
    time: PositiveInt = diffpure.DiffPure.time
    calls: PositiveInt = diffpure.DiffPure.calls

    def build(self, source: Source) -> Defence:
        return on_every_image(diffpure.DiffPure(shared_denoiser(source, self.model), self.time, self.calls))


class RepairAction(SavedDetector):
    """What `pixelwall repair` and `serve --action repair` do."""

    method: str | None = None

    @model_validator(mode="after")
    def _keeps_its_threshold(self) -> Self:
        if self.recalibrate:  # The study would block images that the repairer saw no need to repair.
            raise ValueError(
                "a repairer keeps its detector's threshold; give it a `path` from `pixelwall calibrate`"
            )
        return self

    def build(self, source: Source) -> Defence:
        repairer = Repairer(Firewall.load(self.path, device=source.device), self.method, device=source.device)

        def mended(image: Tensor) -> Tensor:
            """A blocked image comes back as it was, so that the study's own scan blocks it too."""
            picture = repairer.repair(image).picture
            return image if picture is None else pil_to_tensor(picture).to(image.device) / 255

        return replace(super().build(source), purify=lambda pixels: torch.stack([*map(mended, pixels)]))
