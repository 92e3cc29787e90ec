"""What attention gating learns from: random crops, each beside an attacked and a noisy twin."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.controls import GaussianNoise
from pixelwall.attacks.goals import Goal, MatchFeatures, Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.methods import make_attack
from pixelwall.core.settings import Settings
from pixelwall.fitting.observer import Observer
from pixelwall.models.surrogates import Surrogate

_SMALLEST_CROP = 0.6
"""Of the short side. Much smaller crops are blurrier than any picture that the model will get."""


class ExampleSettings(Settings):
    crops: PositiveInt = 1536
    attacks: tuple[str, ...] = Field(default=("pgd", "fgsm", "bim", "eot-pgd"), min_length=1)
    """Batches take turns among them. These are the paper's four."""
    steps: PositiveInt = 10
    eps: tuple[PositiveFloat, ...] = Field(default=(8, 16, 8, 4), min_length=1)
    """In grey levels. The crops of a batch take turns among them."""
    scales: tuple[PositiveFloat, ...] = Field(default=(1, 0.9, 1.3), min_length=1)
    """The attacked file's side as a multiple of the model's, since resizing changes an attack's trace."""


@dataclass(frozen=True, kw_only=True)
class Examples:
    """uint8 [crops, 3, height, width] at the model's input size, on its device."""

    clean: Tensor
    noisy: Tensor
    attacked: Tensor
    methods: tuple[str, ...]
    """The attack on each crop."""

    def __len__(self) -> int:
        return len(self.clean)


def batch_size(device: torch.device) -> int:
    return 8 if device.type == "cpu" else 64


def make_examples(
    network: Surrogate,
    pictures: Sequence[Image.Image],
    settings: ExampleSettings,
    seed: int,
    observer: Observer,
) -> Examples:
    """A classifier is pushed off its own answer; a model without a head, away from its own features."""
    rng, device = random.Random(seed), network.device
    size = min(batch_size(device), -(-settings.crops // len(settings.attacks)))
    counts = [min(size, settings.crops - start) for start in range(0, settings.crops, size)]
    turns = zip(counts, cycle(settings.attacks), cycle(settings.scales))
    sources, batches, methods = _in_random_order(pictures, rng), [], []
    for count, method, scale in observer.track(turns, "Making attacks", len(counts)):
        shape = round(network.size[1] * scale), round(network.size[0] * scale)
        clean = stack_pictures([_crop(next(sources), shape, rng) for _ in range(count)]).to(device)
        eps = torch.tensor([rng.choice(settings.eps) for _ in range(count)], device=device) / 255
        attack = make_attack(method, {} if method == "fgsm" else {"steps": settings.steps})
        goal = _goal(network, clean)
        noisy, attacked = (
            run_attack(each, goal, clean, eps=eps, seed=rng.getrandbits(32)).pixels
            # Noise as strong as the budget allows is the harder negative.
            for each in (GaussianNoise(std=rng.choice([None, 1.0])), attack)
        )
        batches.append([levels_of(network, pixels) for pixels in (clean, noisy, attacked)])
        methods += [method] * count
    clean, noisy, attacked = map(torch.cat, zip(*batches, strict=True))
    return Examples(clean=clean, noisy=noisy, attacked=attacked, methods=tuple(methods))


def levels_of(network: Surrogate, pixels: Tensor) -> Tensor:
    return (network.resize(pixels, network.size) * 255).round().to(torch.uint8)


@torch.no_grad()
def _goal(network: Surrogate, clean: Tensor) -> Goal:
    if network.has_head:
        return Misclassify(network.logits, network.logits(clean).argmax(1))
    return MatchFeatures([network], clean)


def _in_random_order(pictures: Sequence[Image.Image], rng: random.Random) -> Iterator[Image.Image]:
    while True:
        yield from rng.sample(pictures, len(pictures))


def _crop(picture: Image.Image, shape: tuple[int, int], rng: random.Random) -> Image.Image:
    share = min(1, rng.uniform(_SMALLEST_CROP, 1.2))
    width, height = (min(picture.size) * share * rng.choice([1, rng.uniform(0.8, 1)]) for _ in range(2))
    left, top = rng.uniform(0, picture.width - width), rng.uniform(0, picture.height - height)
    crop = picture.resize(shape, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop
