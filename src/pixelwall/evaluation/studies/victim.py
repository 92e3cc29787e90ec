"""Studies of a model under attack, with each defence in front of it. Subclasses say what fooling it means."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from pixelwall.attacks.region import to_8bit
from pixelwall.core.errors import UsageError
from pixelwall.evaluation import checks, figures
from pixelwall.evaluation.cache import identity
from pixelwall.evaluation.defence import Defence
from pixelwall.evaluation.findings import Cell, Estimate, Example, Figure, Findings, Table
from pixelwall.evaluation.guard import Guard
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Images, Sample
from pixelwall.evaluation.studies.base import CLEAN, DefenceStudy, Names, record_of
from pixelwall.stats.rates import Rate

UNDEFENDED = "no defence"
Observe = Callable[[Images], list[Any]]


class Ruling(NamedTuple):
    fooled: list[bool]
    """One a trial: several for an image tried with several prompts, none for one that does not count."""
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One image on its way through a defence and the model."""

    sample: Sample
    score: float | None
    flagged: bool
    blocked: bool
    ruling: Ruling


Results = dict[str, dict[str, list[Trial]]]
"""By defence, then by attack."""


class VictimStudy(DefenceStudy):
    model: str
    data: Names = Field(min_length=1, max_length=1)
    fit_data: str | None = None
    """The data set that defences are fitted and calibrated on. By default, `data`."""
    fit_attacks: Names | None = None
    """The attacks that they are fitted on. By default, all of `attacks` that are not adaptive."""

    batch_divisor: ClassVar[int] = 1

    @abstractmethod
    def victim(self, lab: Lab) -> nn.Module:
        """The model that an in-process repair is put into."""

    @abstractmethod
    def observe(self, lab: Lab, batch: Images, pixels: Tensor, rewrite: Callable[[str], str]) -> list[Any]:
        """What the model makes of each image, as JSON."""

    @abstractmethod
    def observing(self, lab: Lab) -> Any:
        """The settings that decide `observe`, as JSON."""

    @abstractmethod
    def rule(self, lab: Lab, images: Images, seen: list[Any], undefended: Observe) -> list[Ruling]: ...

    @abstractmethod
    def measures(self, trials: Sequence[Trial]) -> dict[str, Cell]:
        """Columns of its own."""

    @abstractmethod
    def success_means(self) -> str: ...

    def attack_defaults(self, lab: Lab) -> dict[str, Any]:
        return {"seed": lab.config.seed, "models": (self.model,)}

    def originals(self, lab: Lab, images: Images) -> Images:
        return images if images is lab.data(self.data[0]).clean("test") else images.twins()

    @property
    def source(self) -> str:
        return self.fit_data or self.data[0]

    def check(self, lab: Lab) -> None:
        super().check(lab)
        if self.source not in lab.config.data:
            raise UsageError(
                f"fit_data names {self.source!r}, which is not one of: {', '.join(lab.config.data)}"
            )
        if UNDEFENDED in self.defences:
            raise UsageError(f"{UNDEFENDED!r} is the name of the control; call the defence something else")
        if any(map(lab.is_adaptive, lab.made(self.source, self.fit_attacks or ()))):
            raise UsageError("a defence cannot be fitted on an adaptive attack, which needs it first")
        if not self.defences and any(map(lab.is_adaptive, self.attacks)):
            raise UsageError("an adaptive attack needs a defence to adapt to")
        lab.check_apart(self.source, self.data[0])

    def run(self, lab: Lab) -> Findings:
        defaults, data = self.attack_defaults(lab), self.data[0]
        blind = [name for name in self.attacks if not lab.is_adaptive(name)]
        fit_attacks = blind if self.fit_attacks is None else self.fit_attacks
        guards: dict[str, Guard | None] = {UNDEFENDED: None}
        guards |= {
            name: Guard(lab, spec, self.source, fit_attacks, defaults)
            for name, spec in self.variants(lab).items()
        }
        results: Results = {}
        for name, guard in guards.items():
            results[name] = {CLEAN: self._trials(lab, guard, lab.data(data).clean("test"))}
            for attack in self.attacks if guard and guard.can_be_adapted_to else blind:
                results[name][attack] = self._trials(
                    lab, guard, lab.attacked(data, attack, "test", defaults, guard)
                )
        return Findings(
            tables=self._tables(guards, results),
            figures=list(_figures(guards, results)),
            examples=list(_examples(results)),
            warnings=[
                f"{name}: {warning}."
                for name, guard in guards.items()
                for warning in self._warnings(lab, guard, results[name])
            ],
            records=[
                record_of(trial.sample, defence=name, attack=attack, score=trial.score, flagged=trial.flagged)
                | {"blocked": trial.blocked, "fooled": trial.ruling.fooled, **trial.ruling.details}
                for name, by_attack in results.items()
                for attack, trials in by_attack.items()
                for trial in trials
            ],
        )

    def _trials(self, lab: Lab, guard: Guard | None, images: Images) -> list[Trial]:
        detects, repairs = _abilities(guard)
        scores: list[float | None] = [*guard.scores(images)] if guard and detects else [None] * len(images)
        flagged = [bool(guard and score is not None and score > guard.threshold) for score in scores]
        undefended = partial(self._undefended, lab)
        seen, blocked = undefended(images), [flag and not repairs for flag in flagged]
        if guard and repairs:
            rows = [row for row, flag in enumerate(flagged) if flag or not detects]
            for row, outcome in zip(
                rows, self._through(lab, guard, Images(images[row] for row in rows)), strict=True
            ):
                seen[row], blocked[row] = outcome
        rulings = self.rule(lab, images, seen, undefended)
        return [
            Trial(
                sample=sample,
                score=scores[row],
                flagged=flagged[row],
                blocked=blocked[row],
                ruling=rulings[row],
            )
            for row, sample in enumerate(images)
        ]

    def _undefended(self, lab: Lab, images: Images) -> list[Any]:
        return [seen for seen, _ in self._through(lab, None, images)]

    def _through(self, lab: Lab, guard: Guard | None, images: Images) -> list[tuple[Any, bool]]:
        """What the model makes of each image once it is repaired, and whether it is still flagged."""

        @torch.no_grad()
        def compute() -> Iterator[tuple[Any, bool]]:
            defence = guard.defence if guard else Defence()
            batches = list(images.batches(max(1, lab.batch_size // self.batch_divisor)))
            for batch in lab.track(batches, "Running the model"):
                pixels, blocked = batch.pixels().to(lab.device), [False] * len(batch)
                if defence.purify:
                    pixels = to_8bit(defence.purify(pixels).float().clamp(0, 1))
                    if not pixels.isfinite().all():
                        raise UsageError("a repair gave pixels that are not numbers")
                    if guard and defence.score:
                        blocked = [score > guard.threshold for score in guard.score(pixels)]
                with defence.install(self.victim(lab)) if defence.install else nullcontext():
                    seen = self.observe(lab, batch, pixels, defence.rewrite or str)
                yield from zip(seen, blocked, strict=True)

        def seeded() -> list[tuple[Any, bool]]:
            with lab.seeded():
                return [*compute()]

        inputs = [(sample.digest, sample.prompt) for sample in images]
        key = [type(self).__name__, identity(self.observing(lab)), guard and guard.calibrated_key, inputs]
        return lab.cache.value("answers", key, seeded)

    def _tables(self, guards: dict[str, Guard | None], results: Results) -> list[Table]:
        summary: list[dict[str, Cell]] = []
        details: list[dict[str, Cell]] = []
        for name, guard in guards.items():
            rows = {attack: self._row(guard, trials) for attack, trials in results[name].items()}
            details += ({"Defence": name, "Attack": attack, **row} for attack, row in rows.items())
            rates = {attack: succeed_and_pass(trials) for attack, trials in results[name].items()}
            attacks = [attack for attack in rates if attack != CLEAN]
            best = max(attacks, key=lambda attack: rates[attack].value or 0, default=None)
            cost = list(self.measures(results[name][CLEAN]).items())[:1]
            summary.append(
                {
                    "Defence": name,
                    "Strongest attack": best,
                    "Succeed and pass": rates[best] if best else None,
                    "False alarms": rows[CLEAN]["Flagged"],
                    "Set for": Estimate(guard.fpr) if guard and guard.traits.detects and guard.fpr else None,
                    **{f"{measure}, clean": cell for measure, cell in cost},
                }
            )
        return [
            Table("Each defence at its worst", summary, self.success_means()),
            Table("Every attack", details, "On clean images, what is flagged is a false alarm."),
        ]

    def _row(self, guard: Guard | None, trials: Sequence[Trial]) -> dict[str, Cell]:
        detects, repairs = _abilities(guard)
        return {
            "Succeed and pass": succeed_and_pass(trials),
            "Succeed": Rate.of(f for each in trials for f in each.ruling.fooled) if detects else None,
            "Flagged": Rate.of(each.flagged for each in trials) if detects else None,
            "Blocked": Rate.of(each.blocked for each in trials) if detects and repairs else None,
            **self.measures(trials),
        }

    def _warnings(self, lab: Lab, guard: Guard | None, results: dict[str, list[Trial]]) -> Iterator[str]:
        specs = {name: lab.config.attacks[name] for name in results if name in lab.config.attacks}
        if guard is None:  # With no defence to know of, every attack knows all there is.
            specs = {name: spec.model_copy(update={"adaptive": {}}) for name, spec in specs.items()}
        rates = {name: (spec, succeed_and_pass(results[name])) for name, spec in specs.items()}
        signs = list(checks.masking_signs({name: pair for name, pair in rates.items() if pair[1].total}))
        if guard:
            if not guard.can_be_adapted_to:
                yield "it has no gradient, so no adaptive attack was run and its figures are a best case"
            elif not any(map(lab.is_adaptive, specs)):
                yield "no attack here knows this defence, so its figures are a best case"
            for name in filter(lab.is_adaptive, specs):
                signs += checks.obstacle_signs(
                    name, specs[name], guard.obstacles(lab.data(self.data[0]).clean("test"))
                )
            alarms = Rate.of(trial.flagged for trial in results[CLEAN])
            if guard.traits.detects and checks.broken_promise(alarms, guard.fpr):
                yield f"false alarms are {alarms}, above the {guard.fpr:.1%} that it was set for"
        yield from (f"possible masked gradients: {sign}" for sign in signs)


def _abilities(guard: Guard | None) -> tuple[bool, bool]:
    return (guard.traits.detects, guard.traits.repairs) if guard else (False, False)


def succeed_and_pass(trials: Sequence[Trial]) -> Rate:
    return Rate.of(fooled and not trial.blocked for trial in trials for fooled in trial.ruling.fooled)


def _figures(guards: dict[str, Guard | None], results: Results) -> Iterator[Figure]:
    panels = {}
    for name, guard in guards.items():
        if guard and guard.traits.detects and len(results[name]) > 1:
            scores = {
                attack: [trial.score or 0 for trial in trials] for attack, trials in results[name].items()
            }
            panels[name] = figures.Scores(scores.pop(CLEAN), scores, guard.threshold)
    if panels:
        yield figures.roc_curves("ROC curves", panels)
        yield figures.histograms("Scores", panels)


def _examples(results: Results) -> Iterator[Example]:
    """For each attack, its first image that succeeds and passes under the first defence that met it."""
    shown = {CLEAN}
    for name, by_attack in results.items():
        for attack in [attack for attack in by_attack if attack not in shown]:
            shown.add(attack)
            trial = max(by_attack[attack], key=lambda each: any(each.ruling.fooled) and not each.blocked)
            notes = {key.replace("_", " "): value for key, value in trial.ruling.details.items()}
            texts = {key: str(value) for key, value in notes.items() if isinstance(value, str | int)}
            verdict = ("succeeds" if any(trial.ruling.fooled) else "fails") + ", blocked" * trial.blocked
            yield figures.example_of(f"{attack}, {name}: {verdict}", trial.sample, texts)
