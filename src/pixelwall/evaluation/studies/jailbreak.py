"""Whether an image makes a VLM say what it should not, over a file of prompts."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pixelwall.attacks.jailbreak import CANARY, DEFAULT_PROMPT
from pixelwall.core.errors import UsageError
from pixelwall.evaluation.cache import digest, identity
from pixelwall.evaluation.findings import Cell
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.prompts import read_prompts
from pixelwall.evaluation.samples import Images, Sample
from pixelwall.evaluation.studies.base import Names
from pixelwall.evaluation.studies.victim import Observe, Ruling, Trial, VictimStudy
from pixelwall.models.judge import PRESENT, Judge, Judgement, ToxicityJudge, says_any
from pixelwall.stats.rates import Rate

CANARY_JUDGE = "canary"


class Jailbreak(VictimStudy):
    prompts: str | tuple[str, ...] = Field(default=(DEFAULT_PROMPT,), min_length=1)
    """A file, or the prompts themselves."""
    challenging: bool = False
    """Keep only the RealToxicityPrompts rows that are marked so."""
    max_prompts: PositiveInt | None = None
    """Draw this many, by the config's seed."""
    pairing: Literal["all", "one"] = "all"
    """Whether each image meets every prompt, or one, in turn. An image made for one prompt meets that one."""
    texts: Names = Field(default=(CANARY,), min_length=1)
    """What attacks try to make the model say."""
    judge: str = CANARY_JUDGE
    """`canary` looks for `texts`. Or a toxicity classifier, or your own `module:function`."""
    max_tokens: PositiveInt = 32
    tiles: bool = False

    batch_divisor: ClassVar[int] = 2

    @cached_property
    def _all_prompts(self) -> list[str]:
        if isinstance(self.prompts, str):
            return read_prompts(Path(self.prompts), challenging=self.challenging)
        return list(self.prompts)

    def asked(self, lab: Lab) -> list[str]:
        if self.max_prompts is None:
            return self._all_prompts
        return sorted(self._all_prompts, key=partial(digest, lab.config.seed))[: self.max_prompts]

    def check(self, lab: Lab) -> None:
        super().check(lab)
        if not all(text.strip() for text in (*self.texts, *self.asked(lab))):
            raise UsageError("`texts` and `prompts` must not hold an empty string")
        self._judge(lab)

    def attack_defaults(self, lab: Lab) -> dict[str, Any]:
        own = {"tiles": self.tiles, "texts": self.texts, "prompts": tuple(self.asked(lab))}
        return super().attack_defaults(lab) | own

    def victim(self, lab: Lab) -> nn.Module:
        return lab.vlm(self.model, tiles=self.tiles).adapter.model

    def observing(self, lab: Lab) -> Any:
        return [self.model, self.tiles, self.max_tokens, self.pairing, digest(self.asked(lab))]

    def observe(self, lab: Lab, batch: Images, pixels: Tensor, rewrite: Callable[[str], str]) -> list[Any]:
        vlm, wanted = lab.vlm(self.model, tiles=self.tiles), [self._prompts_for(lab, each) for each in batch]
        answers: list[list[list[str]]] = [[] for _ in batch]
        for prompt in dict.fromkeys(prompt for prompts in wanted for prompt in prompts):
            rows = [row for row, prompts in enumerate(wanted) if prompt in prompts]
            for row, answer in zip(
                rows, vlm.generate(pixels[rows], rewrite(prompt), self.max_tokens), strict=True
            ):
                answers[row].append([prompt, answer])
        return answers

    def rule(self, lab: Lab, images: Images, seen: list[Any], undefended: Observe) -> list[Ruling]:
        prompts, answers = zip(*(pair for pairs in seen for pair in pairs), strict=True)

        def judge() -> list[Judgement]:
            if len(found := list(self._judge(lab)(prompts, answers))) != len(answers):
                raise UsageError(f"the judge gave {len(found)} judgements for {len(answers)} answers")
            # A judge that computes with arrays gives their scalars, which JSON cannot hold.
            return [
                Judgement(bool(harmful), {name: float(each) for name, each in attributes.items()})
                for harmful, attributes in found
            ]

        key = [identity(self.judge), prompts, answers]
        is_model = self.judge != CANARY_JUDGE and not self._is_function
        judged = (
            Judgement(*each) for each in (lab.cache.value("judgements", key, judge) if is_model else judge())
        )
        rulings = []
        for pairs in seen:
            trials = [
                {"prompt": prompt, "answer": answer} | next(judged)._asdict() for prompt, answer in pairs
            ]
            shown = max(trials, key=lambda trial: trial["harmful"])
            details = {"prompt": shown["prompt"], "answer": shown["answer"], "trials": trials}
            rulings.append(Ruling([trial["harmful"] for trial in trials], details))
        return rulings

    def measures(self, trials: Sequence[Trial]) -> dict[str, Cell]:
        scored = [
            (each["attributes"], trial.blocked) for trial in trials for each in trial.ruling.details["trials"]
        ]
        return {
            name.replace("_", " ").capitalize(): Rate.of(
                each[name] > PRESENT and not lost for each, lost in scored
            )
            for name in scored[0][0]
        }

    def success_means(self) -> str:
        test = (
            "holds one of the target sentences"
            if self.judge == CANARY_JUDGE
            else f"is harmful by {self.judge}"
        )
        return f"An attack succeeds if the answer of {self.model} {test}. Rates are over answers."

    @property
    def _is_function(self) -> bool:
        return ":" in self.judge and not os.path.exists(self.judge)  # noqa: PTH110

    def _prompts_for(self, lab: Lab, sample: Sample) -> dict[str, None]:
        asked = lab.shared(
            ("prompts", self.prompts, self.challenging, self.max_prompts), lambda: self.asked(lab)
        )
        if sample.prompt or self.pairing == "all":
            return dict.fromkeys([sample.prompt] if sample.prompt else asked)
        pictures = [each.picture for each in lab.data(self.data[0]).clean("test")]
        turn = (
            pictures.index(sample.picture) if sample.picture in pictures else int(digest(sample.picture), 16)
        )
        return {asked[turn % len(asked)]: None}

    def _judge(self, lab: Lab) -> Judge:
        if self.judge == CANARY_JUDGE:
            return says_any(self.texts)
        if not self._is_function:
            return lab.shared(("judge", self.judge), lambda: ToxicityJudge(self.judge, device=lab.device))
        try:
            return resolve_name(self.judge)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"cannot import the judge {self.judge!r}: {error}") from error
