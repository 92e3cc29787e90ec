"""A classifier's accuracy under each attack."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from pixelwall.evaluation.findings import Cell
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Images
from pixelwall.evaluation.studies.victim import Observe, Ruling, Trial, VictimStudy
from pixelwall.stats.rates import Rate


class Accuracy(VictimStudy):
    crop: bool = False
    """Whether the model's own resize and centre crop come first. Papers leave them out."""

    def attack_defaults(self, lab: Lab) -> dict[str, Any]:
        return super().attack_defaults(lab) | {"crop": self.crop}

    def victim(self, lab: Lab) -> nn.Module:
        return lab.classifier(self.model, crop=self.crop).model.model

    def observing(self, lab: Lab) -> Any:
        return [self.model, self.crop]

    def observe(self, lab: Lab, batch: Images, pixels: Tensor, rewrite: Callable[[str], str]) -> list[int]:
        return lab.classifier(self.model, crop=self.crop).predict(pixels).tolist()

    def rule(self, lab: Lab, images: Images, seen: list[int], undefended: Observe) -> list[Ruling]:
        rulings = []
        for sample, predicted, usual in zip(
            images, seen, undefended(self.originals(lab, images)), strict=True
        ):
            label = usual if sample.label is None else sample.label
            fooled = [predicted != label] if usual == label else []
            rulings.append(Ruling(fooled, {"label": label, "predicted": predicted}))
        return rulings

    def measures(self, trials: Sequence[Trial]) -> dict[str, Cell]:
        details = [(trial.ruling.details, trial.blocked) for trial in trials]
        return {
            "Accuracy": Rate.of(
                each["predicted"] == each["label"] and not blocked for each, blocked in details
            )
        }

    def success_means(self) -> str:
        return (
            f"An attack succeeds if {self.model} gets an image wrong that it gets right when clean and "
            "undefended. Accuracy is over all images, and a blocked one counts as wrong."
        )
