"""What each attack does to a ViT's attention, and how well the class token gives it away."""

import operator
from typing import Any

import torch
from pydantic import Field
from torchvision.transforms.functional import to_pil_image

from pixelwall.core.errors import UsageError
from pixelwall.detectors.diagnoser import Diagnoser
from pixelwall.diagnosis.behaviours import name_of, summarised
from pixelwall.diagnosis.figure import heat_on
from pixelwall.evaluation.defences.gating import shared_fit
from pixelwall.evaluation.findings import Cell, Estimate, Example, Findings, Table
from pixelwall.evaluation.guard import Guard
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Images
from pixelwall.evaluation.studies.base import CLEAN, DefenceStudy, Names, record_of
from pixelwall.fitting.gating.examples import levels_of
from pixelwall.fitting.gating.heads import inspect_levels, last_disruptions
from pixelwall.fitting.gating.recipe import GatingSettings
from pixelwall.stats.rates import Rate


class Diagnosis(DefenceStudy):
    """`defences` are detectors, whose accuracy is given beside the diagnoser's."""

    model: str
    data: Names = Field(min_length=1, max_length=1)
    attacks: Names = Field(min_length=1)
    harmless: Names = ()
    """Those of `attacks` that a detector should let pass, such as noise."""
    fit: GatingSettings = GatingSettings()

    def check(self, lab: Lab) -> None:
        super().check(lab)
        if strays := [name for name in self.harmless if name not in self.attacks]:
            raise UsageError(f"`harmless` names {strays[0]!r}, which is not among the study's attacks")
        if adaptive := [name for name in self.attacks if lab.is_adaptive(name)]:
            raise UsageError(f"{adaptive[0]} is adaptive; measure it in an accuracy study")

    def run(self, lab: Lab) -> Findings:
        data, defaults = self.data[0], {"seed": lab.config.seed, "models": (self.model,), "crop": False}
        sets = {CLEAN: lab.data(data).clean("test")}
        sets |= {name: lab.attacked(data, name, "test", defaults) for name in self.attacks}
        findings = self._behaviours(lab, sets)
        if guards := {
            name: Guard(lab, spec, data, (), defaults) for name, spec in self.variants(lab).items()
        }:
            findings.tables.insert(0, self._detection(guards, sets))
        return findings

    def _detection(self, guards: dict[str, Guard], sets: dict[str, Images]) -> Table:
        rows: dict[str, dict[str, Cell]] = {name: {"Images": name} for name in (*sets, "all")}
        for detector, guard in guards.items():
            if not guard.traits.detects:
                raise UsageError(f"{detector} detects nothing; measure it in an accuracy study")
            right = {
                name: [
                    (score > guard.threshold) != (name in (CLEAN, *self.harmless))
                    for score in guard.scores(images)
                ]
                for name, images in sets.items()
            }
            right["all"] = [each for outcomes in right.values() for each in outcomes]
            for name, outcomes in right.items():
                rows[name][detector] = Rate.of(outcomes)
        caption = f"A detector is right to pass {', '.join((CLEAN, *self.harmless))}, and to flag the rest."
        return Table("Detector accuracy", list(rows.values()), caption)

    @torch.no_grad()
    def _behaviours(self, lab: Lab, sets: dict[str, Images]) -> Findings:
        fit = shared_fit(lab, self.model, self.data[0], self.fit)
        diagnoser, harmless = fit.diagnoser, fit.diagnoser.config.harmless
        views, seen = {}, {}
        for name, images in sets.items():
            batches = images.batches(lab.batch_size)
            levels = torch.cat([levels_of(fit.network, batch.pixels().to(lab.device)) for batch in batches])
            views[name], seen[name] = levels[0].cpu(), inspect_levels(fit.adapter, levels, [fit.block])
        place = {sample.digest: row for row, sample in enumerate(sets[CLEAN])}
        rows: list[dict[str, Cell]] = []
        findings = Findings(tables=[Table("Each attack", rows, _CAPTION), _clusters(diagnoser)])
        for name in self.attacks:
            twins = [place[twin.digest] for twin in sets[name].twins()]
            measures = last_disruptions(seen[name], seen[CLEAN], twins)
            tokens, typical = seen[name].summaries[fit.block], summarised(measures)
            predicted, nearest = diagnoser(tokens).tolist(), diagnoser.nearest_cluster(tokens).tolist()
            cells: dict[str, Cell] = {
                "Attack": name,
                "Diagnoser accuracy": Rate.of(map(operator.eq, predicted, nearest, strict=True)),
                "Shift": Estimate(typical.shift, percent=False),
                "Flattening": Estimate(typical.flattening, percent=False),
                "Measured as": name_of(typical, harmless),
            }
            for index in range(len(diagnoser.centroids)):
                cells[f"In cluster {index + 1}"] = Rate(predicted.count(index), len(predicted))
            rows.append(cells)
            facts: dict[str, Any] = {"cluster": predicted, "shift": measures[:, 0].tolist()}
            facts["flattening"] = measures[:, 1].tolist()
            findings.records += [
                record_of(sample, attack=name, **{key: values[row] for key, values in facts.items()})
                for row, sample in enumerate(sets[name])
            ]
        last = max(seen[CLEAN].attention)
        maps = {
            name: heat_on(to_pil_image(views[name]), seen[name].attention[last][0].mean(0)) for name in sets
        }
        findings.examples.append(Example("The class token's attention in the last block", maps))
        return findings


_CAPTION = (
    "The diagnoser is right when it gives the nearest K-means cluster. Shift and flattening are medians, "
    "of the class token's attention in the last block against that on the clean twin."
)


def _clusters(diagnoser: Diagnoser) -> Table:
    config = diagnoser.config
    rows: list[dict[str, Cell]] = [
        {
            "Cluster": str(index + 1),
            "Behaviour": behaviour.name,
            "Share": Estimate(behaviour.share),
            "Shift": Estimate(behaviour.typical.shift, percent=False),
            "Flattening": Estimate(behaviour.typical.flattening, percent=False),
        }
        for index, behaviour in enumerate(config.behaviours)
    ]
    caption = (
        f"On the fitting attacks. 95% of noisy images stay under a shift of {config.harmless.shift:.3f} and "
        f"a flattening of {config.harmless.flattening:.3f}; a cluster is named after what it exceeds most."
    )
    return Table("The clusters", rows, caption)
