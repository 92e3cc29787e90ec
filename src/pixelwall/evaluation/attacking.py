"""The attack stage: lossless images in the cache, a batch at a time."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator
from torchvision.transforms.functional import to_pil_image

from pixelwall.attacks.jailbreak import DEFAULT_PROMPT, Jailbreak
from pixelwall.attacks.recipe import Attacker, Recipe
from pixelwall.evaluation.cache import digest, identity
from pixelwall.evaluation.samples import Images

if TYPE_CHECKING:
    from pixelwall.evaluation.guard import Guard
    from pixelwall.evaluation.lab import Lab

_OUTCOMES = "outcomes.json"


class AttackSpec(Recipe):
    targeted: bool = True
    """Whether an attack on encoders moves towards the image's target, or only away from the image."""
    per_prompt: bool = False
    """Each image is made for one of `prompts`, in turn, and is tested on that one alone."""

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        self.attack()
        return self

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Takes the study's seed and, unless it is a transfer attack, the study's model and its settings."""
        usable = defaults.keys() & {"seed"} if self.transfers else defaults.keys()
        return self.model_copy(update={name: defaults[name] for name in usable - self.model_fields_set})


def make_attacks(lab: Lab, name: str, spec: AttackSpec, clean: Images, against: Guard | None) -> Images:
    """`clean` attacked, in order. `against` is the defence that an adaptive attack knows."""
    key = [identity(spec), against and against.calibrated_key]

    def fill(batch: Images, seed: int, folder: Path) -> None:
        runner, rewrite = _attacker(lab, spec, against), against and against.defence.rewrite
        if runner.kind == "vlm":
            prompts = (batch[0].prompt,) if batch[0].prompt else spec.prompts or (DEFAULT_PROMPT,)
            runner.recipe = spec.model_copy(update={"prompts": tuple(map(rewrite or str, prompts))})
        targets = batch.targets().pixels() if runner.kind == "encoder" and spec.targeted else None
        pixels, labels = batch.pixels(), [sample.label for sample in batch if sample.label is not None]
        if runner.kind == "classifier" and not labels:  # Before a repair can change the model's answers.
            labels = runner.classifier.predict(pixels.to(lab.device)).tolist()
        with _installed(runner, against):
            outcome = runner.run(pixels, targets=targets, labels=labels or None, seed=seed)
        for row, levels in enumerate(outcome.levels.cpu()):
            to_pil_image(levels).save(folder / f"{row}.png", compress_level=1)
        columns = {"success": outcome.success, "linf": outcome.linf, "l2": outcome.l2}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        (folder / _OUTCOMES).write_text(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))

    size = lab.batch_size
    if spec.per_prompt:
        prompts = cycle(spec.prompts or (DEFAULT_PROMPT,))
        clean, size = Images(replace(sample, prompt=next(prompts)) for sample in clean), 1
    elif lab.cache.value("kinds", identity([spec.model_names(), spec.method]), spec.model_kind) == "vlm":
        size = max(1, size // 8)
    made = []
    for batch in lab.track(list(clean.batches(size)), f"Attacking with {name}"):
        inputs = [
            (each.digest, each.label, each.prompt, each.target and each.target.digest) for each in batch
        ]
        seed = int(digest(spec.seed, inputs)[:14], 16)
        folder = lab.cache.folder("attacks", [key, inputs], partial(fill, batch, seed))
        outcomes = json.loads((folder / _OUTCOMES).read_bytes())
        made += [
            replace(twin, path=folder / f"{row}.png", side=None, twin=twin, outcome=outcome)
            for row, (twin, outcome) in enumerate(zip(batch, outcomes, strict=True))
        ]
    return Images(made)


def _attacker(lab: Lab, spec: AttackSpec, against: Guard | None) -> Attacker:
    """Attacks on the same models share one copy of them."""
    speaks = bool(spec.texts or spec.prompts) or spec.method == Jailbreak.name
    key = (spec.model_names(), spec.transfers, spec.crop, spec.tiles, speaks, spec.target_class)
    attacker = copy.copy(lab.shared(("attacker", key), lambda: Attacker(spec, device=lab.device)))
    attacker.recipe, attacker.attack = spec, spec.attack()
    attacker.defence = against.as_attacker_sees_it() if against else None
    return attacker


@contextmanager
def _installed(attacker: Attacker, against: Guard | None) -> Iterator[None]:
    """Puts an in-process repair into the attacker's own copies of the model."""
    with ExitStack() as stack:
        if against and against.defence.install and not against.traits.detects:
            if attacker.kind == "classifier":
                models = {attacker.classifier.model.model, attacker.classifier.fast.model}
            elif attacker.kind == "vlm":
                models = {attacker.vlm.adapter.model}
            else:
                models = {encoder.model for encoder in attacker.encoders}
            for model in models:
                stack.enter_context(against.defence.install(model))
        yield
