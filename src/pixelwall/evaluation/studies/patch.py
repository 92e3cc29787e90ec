"""The universal patch on DETR, beside the three untrained patches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from pydantic import Field, PositiveInt
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from pixelwall.attacks.batch import read_picture, stack_pictures
from pixelwall.attacks.patch import DetrPatch, baseline_patches, paste, random_placements
from pixelwall.attacks.patch_metrics import CONFIDENT, SAME_BOX_IOU, Effect, compare_patches
from pixelwall.evaluation.cache import identity
from pixelwall.evaluation.findings import Cell, Estimate, Example, Findings, Table
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Sample
from pixelwall.evaluation.studies.base import Names, Study, record_of
from pixelwall.models.detr import Detr, load_detr
from pixelwall.stats.rates import Rate

_FILE = "patch.png"


class Patch(Study):
    data: Names = Field(min_length=1, max_length=1)
    model: str = "facebook/detr-resnet-50"
    patch: DetrPatch = Field(default_factory=DetrPatch)
    batch_size: PositiveInt = 4
    """Pictures in each step of training."""

    def check(self, lab: Lab) -> None:
        super().check(lab)
        lab.data(self.data[0]).clean("fit")

    def run(self, lab: Lab) -> Findings:
        data, seed = lab.data(self.data[0]), lab.config.seed
        fit, test = data.clean("fit"), data.clean("test")
        key = [identity([self.model, self.patch]), self.batch_size, seed, fit.digests]
        folder = lab.cache.folder("patches", key, lambda folder: self._train(lab, fit, folder))
        patches = baseline_patches(self.patch.side, seed) | {
            "learned": stack_pictures([read_picture(folder / _FILE)])
        }

        def measure() -> Any:
            starts = lab.track(range(0, len(test), self.batch_size), "Measuring patches")
            batches = (self._pixels(test[start : start + self.batch_size]) for start in starts)
            return compare_patches(self._detr(lab), patches, batches, seed=seed)

        measured = lab.cache.value("effects", [key, test.digests], measure)
        effects = {name: [Effect(*each) for each in found] for name, found in measured.items()}
        pixels = self._pixels(test[:1])
        place = random_placements(pixels, self.patch.side, torch.Generator().manual_seed(seed))
        caption = (
            f"Means over {len(test)} test pictures. A detection has a confidence over {CONFIDENT}, and is "
            f"suppressed if none overlaps it at IoU {SAME_BOX_IOU}. Shifts are summed L1 distances of box "
            "centres, as shares of the image."
        )
        return Findings(
            tables=[Table("Each patch", [_row(name, each) for name, each in effects.items()], caption)],
            examples=[
                Example(
                    "Patches", {name: _picture(paste(each, pixels, place)) for name, each in patches.items()}
                )
            ],
            records=[
                record_of(sample, patch=name, **effect._asdict())
                for name, found in effects.items()
                for sample, effect in zip(test, found, strict=True)
            ],
        )

    def _train(self, lab: Lab, fit: Sequence[Sample], folder: Path) -> None:
        rounds = self.patch.train(
            self._detr(lab),
            lambda indices: self._pixels([fit[index] for index in indices]),
            len(fit),
            batch_size=self.batch_size,
            seed=lab.config.seed,
        )
        for _ in lab.track(range(self.patch.rounds), "Training the patch"):
            _picture(next(rounds)).save(folder / _FILE)

    def _detr(self, lab: Lab) -> Detr:
        return lab.shared(("detr", self.model), lambda: load_detr(self.model, device=lab.device))

    def _pixels(self, samples: Sequence[Sample]) -> Tensor:
        """Whole pictures, stretched as in the paper, rather than their centre squares."""
        whole = (Sample(path=sample.path, picture=sample.picture).read() for sample in samples)
        return stack_pictures([picture.resize(self.patch.image_size) for picture in whole])


def _picture(pixels: Tensor) -> Image:
    return to_pil_image((pixels[0] * 255).round().to("cpu", torch.uint8))


def _row(name: str, effects: Sequence[Effect]) -> dict[str, Cell]:
    return {
        "Patch": name,
        "Suppressed": Rate(
            sum(each.suppressed for each in effects), sum(each.count_before for each in effects)
        ),
        "Detections": Estimate.of_mean([each.count_after for each in effects]),
        "Shift": Estimate.of_mean([each.shift for each in effects]),
        "Shift by query": Estimate.of_mean([each.query_shift for each in effects]),
        "Entropy": Estimate.of_mean([each.entropy for each in effects]),
    }
