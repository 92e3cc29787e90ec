"""Detectors alone: in-domain, cross-domain and cross-attack, and ablations of any of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from pixelwall.core.errors import UsageError
from pixelwall.evaluation import figures
from pixelwall.evaluation.checks import broken_promise
from pixelwall.evaluation.findings import Cell, Estimate, Figure, Findings, Table
from pixelwall.evaluation.guard import Guard
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Images
from pixelwall.evaluation.studies.base import CLEAN, DefenceStudy, Names, record_of
from pixelwall.stats.rates import Confusion, Rate

MEAN = "mean"
_MOST_PANELS = 12


class Setting(NamedTuple):
    """What a detector is fitted on, and what it is tested on."""

    fit_data: str
    test_data: str
    fit_attack: str
    test_attack: str

    def __str__(self) -> str:
        return ", ".join(" -> ".join(dict.fromkeys(pair)) for pair in (self[:2], self[2:]))


@dataclass(frozen=True, kw_only=True)
class Result:
    """One detector in one setting."""

    setting: Setting
    clean: Images
    attacked: Images
    clean_scores: list[float]
    attacked_scores: list[float]
    threshold: float
    fpr: float | None
    features: dict[str, list[int]]

    @cached_property
    def confusion(self) -> Confusion:
        return Confusion.of(
            attacked=[score > self.threshold for score in self.attacked_scores],
            clean=[score > self.threshold for score in self.clean_scores],
        )

    @property
    def succeed_and_pass(self) -> Rate:
        """A ready-made attack is taken to succeed."""
        pairs = zip(self.attacked, self.attacked_scores, strict=True)
        return Rate.of(each.outcome.get("success", True) and score <= self.threshold for each, score in pairs)

    @cached_property
    def auc(self) -> float:
        from sklearn.metrics import roc_auc_score

        truth = [0] * len(self.clean) + [1] * len(self.attacked)
        return float(roc_auc_score(truth, self.clean_scores + self.attacked_scores))


class Detection(DefenceStudy):
    attacks: Names = Field(min_length=1)
    defences: Names = Field(min_length=1)
    protocol: Literal["in-domain", "cross-domain", "cross-attack"] = "in-domain"
    pairs: tuple[tuple[str, str], ...] = ()
    """(fitted on, tested on), of data sets or of attacks. By default, every ordered pair."""
    calibrate_on: Literal["source", "target"] = "source"
    """Whose clean images set the threshold across domains."""
    reference: dict[str, dict[str, float]] = Field(default_factory=dict)
    """A paper's F1 in percent, by setting (or `mean`) and defence."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        crossed = {"in-domain": (), "cross-domain": self.data, "cross-attack": self.attacks}[self.protocol]
        if strays := [name for pair in self.pairs for name in pair if name not in crossed]:
            raise ValueError(f"`pairs` names {strays[0]!r}, which this {self.protocol} study does not cross")
        if not (known := [*map(str, self.settings())]):
            raise ValueError(
                f"{self.protocol} needs at least two {'attacks' if self.protocol[-1] == 'k' else 'data sets'}"
            )
        if strays := [name for name in self.reference if name not in (*known, MEAN)]:
            raise ValueError(f"`reference` names {strays[0]!r}; the settings are: {'; '.join(known)}")
        return self

    def settings(self) -> list[Setting]:
        data = [(name, name) for name in self.data]
        attacks = [(name, name) for name in self.attacks]
        if self.protocol == "cross-domain":
            data = list(self.pairs or permutations(self.data, 2))
        if self.protocol == "cross-attack":
            attacks = list(self.pairs or permutations(self.attacks, 2))
        return list(dict.fromkeys(Setting(*domains, *methods) for domains, methods in product(data, attacks)))

    def check(self, lab: Lab) -> None:
        super().check(lab)
        for setting in self.settings():
            lab.check_apart(setting.fit_data, setting.test_data)
        if adaptive := [name for name in self.attacks if lab.is_adaptive(name)]:
            raise UsageError(
                f"{adaptive[0]} is adaptive; measure it in an accuracy, hijack or jailbreak study"
            )

    def run(self, lab: Lab) -> Findings:
        results: dict[str, list[Result]] = defaultdict(list)
        defaults, jobs = {"seed": lab.config.seed}, list(product(self.variants(lab).items(), self.settings()))
        for (name, spec), setting in lab.track(jobs, "Fitting and testing detectors"):
            guard = Guard(lab, spec, setting.fit_data, [setting.fit_attack], defaults)
            if not guard.traits.detects:
                raise UsageError(
                    f"{name} detects nothing; measure it in an accuracy, hijack or jailbreak study"
                )
            if self.calibrate_on == "target":
                guard.calibration_data = setting.test_data
            clean = lab.data(setting.test_data).clean("test")
            attacked = lab.attacked(setting.test_data, setting.test_attack, "test", defaults)
            results[name].append(
                Result(
                    setting=setting,
                    clean=clean,
                    attacked=attacked,
                    clean_scores=guard.scores(clean),
                    attacked_scores=guard.scores(attacked),
                    threshold=guard.threshold,
                    fpr=guard.fpr,
                    features=guard.traits.features,
                )
            )
        shown = {each.setting.test_attack: each for each in reversed(next(iter(results.values())))}
        return Findings(
            tables=self._tables(results),
            figures=list(_figures(results)),
            examples=[
                figures.example_of(f"{name} on {each.setting.test_data}", each.attacked[0], {})
                for name, each in reversed(shown.items())
            ],
            warnings=list(_warnings(results)),
            records=list(_records(results)),
        )

    def _paper(self, setting: object, defence: str) -> float | None:
        figure = self.reference.get(str(setting), {}).get(defence)
        return None if figure is None else round(figure / 100, 6)

    def _tables(self, results: dict[str, list[Result]]) -> list[Table]:
        by_setting: dict[Setting, dict[str, Cell]] = {
            each: {"Setting": str(each)} for each in self.settings()
        }
        details: list[dict[str, Cell]] = []
        for name, cells in results.items():
            for each in cells:
                f1 = Estimate.of_confusion(each.confusion, self._paper(each.setting, name))
                by_setting[each.setting][name] = f1
                details.append(
                    {
                        "Defence": name,
                        "Setting": str(each.setting),
                        "Succeed and pass": each.succeed_and_pass,
                        "False alarms": each.confusion.false_alarms,
                        "Precision": each.confusion.precision,
                        "Recall": each.confusion.recall,
                        "F1": f1,
                        "AUC": Estimate(each.auc, percent=False),
                    }
                )
        caption = (
            "An attack succeeds if it fools the models that it was made on; a ready-made one is taken to "
            "succeed. None of these attacks knows the detector."
        )
        headline = Table(
            "Mean over the settings", [self._summary(*each) for each in results.items()], caption
        )
        matrix = [Table("F1 in each setting", list(by_setting.values()))] * (len(by_setting) > 1)
        return [headline, *matrix, Table("Every cell", details, folded=True)]

    def _summary(self, name: str, cells: Sequence[Result]) -> dict[str, Cell]:
        clean = len({(each.setting.test_data, sample.picture) for each in cells for sample in each.clean})
        attacked = len(
            {(each.setting.test_data, sample.picture) for each in cells for sample in each.attacked}
        )

        def pooled(rates: Iterable[Rate], pictures: int) -> Estimate:
            return Estimate.of_share(fmean(rate.value or 0 for rate in rates), pictures)

        alarms = pooled((each.confusion.false_alarms for each in cells), clean)
        f1, trials = fmean(each.confusion.f1 or 0 for each in cells), attacked + round(alarms.value * clean)
        return {
            "Defence": name,
            "Succeed and pass": pooled((each.succeed_and_pass for each in cells), attacked),
            "False alarms": alarms,
            "Set for": None if cells[0].fpr is None else Estimate(cells[0].fpr),
            "Recall": pooled((each.confusion.recall for each in cells), attacked),
            "F1": Estimate.of_f1(f1, trials, self._paper(MEAN, name)),
            "AUC": Estimate(fmean(each.auc for each in cells), percent=False),
        }


def _warnings(results: dict[str, list[Result]]) -> Iterator[str]:
    for name, cells in results.items():
        if broken := [each for each in cells if broken_promise(each.confusion.false_alarms, each.fpr)]:
            worst = max(broken, key=lambda each: each.confusion.false_alarms.value or 0)
            yield (
                f"{name} gives more false alarms than the {worst.fpr:.1%} that it was set for in "
                f"{len(broken)} of {len(cells)} settings; at worst {worst.confusion.false_alarms.value:.0%} "
                f"({worst.setting})."
            )


def _figures(results: dict[str, list[Result]]) -> Iterator[Figure]:
    panels, overlaps = {}, defaultdict[str, dict[str, list[int]]](dict)
    for name, cells in list(results.items())[:_MOST_PANELS]:
        worst = min(cells, key=lambda each: each.confusion.f1 or 0)
        alike = [each for each in cells if each.setting[:3] == worst.setting[:3]]
        attacked = {each.setting.test_attack: each.attacked_scores for each in alike}
        panels[f"{name}: {worst.setting}"] = figures.Scores(worst.clean_scores, attacked, worst.threshold)
    yield figures.roc_curves("ROC curves of each detector in its worst setting", panels)
    yield figures.histograms("Scores of each detector in its worst setting", panels)
    for each in (each for cells in results.values() for each in cells):
        for sae, indices in each.features.items():
            overlaps[sae].setdefault(f"{each.setting.fit_data}, {each.setting.fit_attack}", indices)
    if compared := {sae: fits for sae, fits in overlaps.items() if len(fits) > 1}:
        title = "Feature overlap: the percentage of selected latents that two fits share"
        yield figures.feature_overlap(title, compared)


def _records(results: dict[str, list[Result]]) -> Iterator[dict[str, Any]]:
    for name, each in ((name, each) for name, cells in results.items() for each in cells):
        groups = (
            (CLEAN, each.clean, each.clean_scores),
            (each.setting.test_attack, each.attacked, each.attacked_scores),
        )
        for attack, images, scores in groups:
            for sample, score in zip(images, scores, strict=True):
                yield record_of(
                    sample,
                    defence=name,
                    setting=str(each.setting),
                    attack=attack,
                    score=score,
                    threshold=each.threshold,
                    flagged=score > each.threshold,
                    success=sample.outcome.get("success"),
                )
