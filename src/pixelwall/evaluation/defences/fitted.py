"""Any method of `pixelwall fit`, fitted on the study's own split from cached activations."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

import torch
from PIL.Image import Image
from pydantic import Field, JsonValue, PositiveInt, model_validator
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from pixelwall.core.errors import UsageError
from pixelwall.detectors.count import CountScorer
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.part import Scorer
from pixelwall.detectors.record import Calibration, DetectorRecord, ModelRecord, Probe
from pixelwall.evaluation.activations import Reader
from pixelwall.evaluation.cache import identity
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.samples import Images, Sample
from pixelwall.evaluation.studies.base import Names
from pixelwall.firewall.model_views import ModelViews, ViewScorer
from pixelwall.fitting.evidence import Evidence
from pixelwall.fitting.methods import find_method
from pixelwall.fitting.options import FitOptions, saes_for
from pixelwall.fitting.own_attacks import look_alikes
from pixelwall.fitting.textures import MOST, textured
from pixelwall.models.attention import PROBE_PREFIX
from pixelwall.models.runtime import fast_dtype
from pixelwall.sae.files import load_saes, save_saes
from pixelwall.sae.topk import TopKSae
from pixelwall.sae.trainer import SaeConfig

_SAE_METHODS = ("saegis", "saegis-before-topk", "reconstruction")
_LOOK_ALIKE_SHARE = 0.4
"""Of the clean images, as in `fit`."""


class Fitted(DefenceSpec):
    model: str
    preprocessing: dict[str, JsonValue] = Field(default_factory=dict)
    """Changes to the model's image processor."""
    method: str = "refined"
    layers: Names = ()
    """By default the method's own."""
    features: PositiveInt | None = None
    """K. By default the method's own."""
    attacked: PositiveInt | None = None
    """How many images of each attack it is fitted on. By default, all."""
    sae: SaeConfig = Field(default_factory=SaeConfig)
    sae_data: str | None = None
    """The data set on whose `fit` split SAEs are trained. By default, the one that it is fitted on."""
    saes: str | None = None
    """A folder of trained SAEs, to use instead."""

    uses_shipped_weights: ClassVar[bool] = False

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        method = find_method(self.method)
        if any(layer.startswith(PROBE_PREFIX) != method.reads_attention for layer in self.layers):
            raise ValueError(f"`{PROBE_PREFIX}` layers are for the pip method, which reads no others")
        if (self.saes or self.sae_data) and self.method not in _SAE_METHODS:
            raise ValueError(f"`saes` and `sae_data` are for the methods {', '.join(_SAE_METHODS)}")
        return self

    def reads(self) -> tuple[str, ...]:
        return (self.sae_data,) if self.sae_data else ()

    def build(self, source: Source) -> Defence:
        reader, saved = Reader(source.lab, self.model, self.preprocessing), source.folder / "scorer"
        if not saved.exists():
            self._save(self._fit(source, reader), saved)
        scorer = Detector.load(saved).scorers[0]
        placed = ViewScorer([scorer], source.device, fast_dtype(source.device))

        def score_images(images: Images) -> Tensor:
            scores = []
            for batch in reader.batches(images, scorer.layers):
                views = placed({layer: tokens.flatten(0, 1) for layer, tokens in batch.items()})
                scores.append(views.view(len(batch[scorer.layers[0]]), -1).amax(dim=1))
            return torch.cat(scores)

        def engine() -> ModelViews:
            return source.lab.shared(source.folder, lambda: ModelViews.on(reader.adapter, [scorer]))

        def score(pixels: Tensor) -> Tensor:
            pictures = [to_pil_image(image) for image in (pixels * 255).round().to("cpu", torch.uint8)]
            return torch.tensor([each.score for each in engine().measure(pictures)], device=pixels.device)

        return Defence(
            score=score,
            least_threshold=find_method(self.method).least_threshold,
            score_images=score_images,
            soft_score=None if find_method(self.method).reads_attention else lambda x: engine().soft_score(x),
            features=self._selected(scorer, source),
        )

    def _fit(self, source: Source, reader: Reader) -> Scorer:
        lab, method, clean = source.lab, find_method(self.method), source.clean()
        layers = self.layers or lab.cache.value(
            "layers", [reader.key, self.method], lambda: method.layers(reader.adapter)
        )
        attacks = source.attacked() if method.needs_attacks else {}
        if method.needs_attacks and not attacks:
            raise UsageError(f"the {self.method} method needs an attack to be fitted on")
        if short := [name for name, images in attacks.items() if len(images) < (self.attacked or 0)]:
            raise UsageError(
                f"attacked = {self.attacked}, but {short[0]} has {len(attacks[short[0]])} to fit on"
            )
        usual = reader.each(clean, layers)
        attacked = [
            item for images in attacks.values() for item in reader.each(images, layers)[: self.attacked]
        ]
        if method.wants_look_alikes:
            some = Images(clean[-max(1, int(len(clean) * _LOOK_ALIKE_SHARE)) :])
            usual += reader.each(_copies(source, look_alikes, some), layers)
            for found, images in [
                (usual, clean[:]),
                *((attacked, each[: self.attacked]) for each in attacks.values()),
            ]:
                found += reader.each(_copies(source, textured, Images(images[:MOST])), layers)
        options = FitOptions(sae=self.sae, features=self.features, device=source.device, seed=lab.config.seed)
        if self.method in _SAE_METHODS:
            options = replace(
                options, saes={layer: self._sae(source, reader, layer, options) for layer in layers}
            )
        return method.fit(Evidence(clean=usual, attacked=attacked), layers, options)

    def _sae(self, source: Source, reader: Reader, layer: str, options: FitOptions) -> TopKSae:
        """One for every fit on this layer, so that their features can be compared."""
        lab = source.lab
        if self.saes:
            given = lab.shared(("saes", self.saes), lambda: load_saes(self.saes or ""))
            if layer not in given:
                raise UsageError(f"{self.saes} has no SAE for {layer}; it has: {', '.join(given)}")
            return given[layer]
        images = lab.data(self.sae_data or source.data).clean("fit")

        def train(folder: Path) -> None:
            save_saes(saes_for(reader.each(images, [layer]), [layer], options), folder)

        key = [reader.key, layer, identity(self.sae), options.seed, images.digests]
        return load_saes(lab.cache.folder("saes", key, train))[layer]

    def _selected(self, scorer: Scorer, source: Source) -> dict[str, list[int]]:
        if not isinstance(scorer, CountScorer):
            return {}
        origin = Path(self.saes).name if self.saes else self.sae_data or source.data
        which = f"{Path(self.model).name}, {origin}, {self.sae.latents} latents, k {self.sae.k}"
        return {
            f"{layer} ({which})": count.get_buffer("selected").nonzero().flatten().tolist()
            for layer, count in zip(scorer.layers, scorer.per_layer, strict=True)
        }

    def _save(self, scorer: Scorer, folder: Path) -> None:
        """In the detector format, but with no threshold: that is the study's to set."""
        record = DetectorRecord(
            model=ModelRecord(id=self.model, revision=None),
            views="model",
            preprocessing=self.preprocessing,
            calibration=Calibration(threshold=0, fpr=0.5, size=1, above=0, interval=(0, 1)),
            probe=Probe(score=0, tolerance=0),
        )
        Detector(record, [scorer.cpu()]).save(folder)


def _copies(
    source: Source, change: Callable[[Iterable[Image], int], Iterable[Image]], images: Images
) -> Images:
    """`images` as `change` leaves them, kept in the cache."""
    seed = source.lab.config.seed

    def make(folder: Path) -> None:
        for row, picture in enumerate(change(images.pictures(), seed)):
            picture.save(folder / f"{row}.png", compress_level=1)

    folder = source.lab.cache.folder("look-alikes", [change.__name__, images.digests, seed], make)
    return Images(Sample(path=folder / f"{row}.png", picture=each.picture) for row, each in enumerate(images))
