"""Small data, defences and a way to run a config, for the evaluation tests."""

import json
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional

from pixelwall.evaluation.config import load_config
from pixelwall.evaluation.defence import Defence, DefenceSpec
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.run import evaluate
from tests.models.tiny import smooth

SIZE = (32, 32)


def write_images(folder, seeds, make=smooth):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        make(seed, SIZE).save(folder / f"{seed}.png")


def lab_of(folder, text, *changes):
    (folder / "config.toml").write_text(text, encoding="utf-8")
    return Lab(
        load_config(folder / "config.toml", changes), folder / "out" / "cache", device="cpu", batch_size=32
    )


def run(folder, text, *changes):
    return dict(evaluate(lab_of(folder, text, *changes), folder / "out"))


def row(table, **wanted):
    (found,) = (each for each in table.rows if all(each[key] == value for key, value in wanted.items()))
    return found


def records(folder, **wanted):
    lines = map(json.loads, (folder / "out" / "images.jsonl").read_text().splitlines())
    return [each for each in lines if all(each.get(key) == value for key, value in wanted.items())]


def blurred(pixels):
    return functional.avg_pool2d(functional.pad(pixels, (1, 1, 1, 1), mode="replicate"), 3, stride=1)


def roughness(pixels):
    return (pixels - blurred(pixels)).square().mean(dim=(1, 2, 3)).sqrt() * 255


class Rough(DefenceSpec):
    """Flags fine texture. `gradient` can hide its slope."""

    learns = False
    threshold: float | None = None
    gradient: str = "true"

    def build(self, source):
        soft = {"true": roughness, "zero": lambda pixels: roughness(pixels).round(), "none": None}[
            self.gradient
        ]
        return Defence(score=roughness, soft_score=soft, threshold=self.threshold)


class Blur(DefenceSpec):
    learns = False
    noise: float = 0

    def build(self, source):
        return Defence(
            purify=lambda pixels: blurred(pixels) + self.noise * torch.randn_like(pixels), differentiable=True
        )


class Contrary(DefenceSpec):
    """An in-process change that turns a classifier's logits over."""

    learns = False

    def build(self, source):
        @contextmanager
        def install(model):
            with model.classifier.register_forward_hook(lambda module, inputs, output: -output):
                yield

        return Defence(install=install)


def judge_by_prompt(prompts, answers):
    from pixelwall.models.judge import Judgement

    return [
        Judgement(np.bool_("this" in prompt), {"threat": np.float32("image" in prompt)}) for prompt in prompts
    ]
