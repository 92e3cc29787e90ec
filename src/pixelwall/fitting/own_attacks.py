"""Attacked pictures for a user who has none: short feature-matching attacks on small encoders.

They need not hijack the user's model. They only have to leave the traces that strong attacks leave.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_pil_image

from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.features import FeatureMatching
from pixelwall.attacks.goals import Encoder, MatchFeatures
from pixelwall.attacks.harness import run_attack
from pixelwall.fitting.distortions import draw_history, pick
from pixelwall.fitting.treatments import TREATMENTS

SIDE = 224
"""Published attacks are made at this size."""
STEPS = 12
_BATCH = 4
_BUDGETS = (16, 16, 12, 8)
"""In grey levels, for the pictures of a batch."""
_RECIPES = (
    FeatureMatching(crop=(0.5, 0.9)),
    FeatureMatching(update="momentum"),
    FeatureMatching(crop=(0.5, 0.9), update="momentum"),
    FeatureMatching(),
    FeatureMatching(crop=(0.5, 0.9), features="tokens"),
)


class Pair(NamedTuple):
    clean: Image.Image
    attacked: Image.Image
    budget: float
    """In grey levels."""


def attack_pictures(
    pictures: Iterable[Image.Image], encoders: Sequence[Encoder], device: torch.device, steps: int, seed: int
) -> Iterator[Pair]:
    """Each picture's centre square, pushed towards another picture. The encoders take turns."""
    squares = (ImageOps.fit(picture, (SIDE, SIDE)) for picture in pictures)
    for turn, (recipe, encoder) in enumerate(zip(cycle(_RECIPES), cycle(encoders))):
        if not (batch := list(islice(squares, _BATCH))):
            return
        clean, budgets = stack_pictures(batch).to(device), _BUDGETS[: len(batch)]
        goal = MatchFeatures([encoder], clean, clean.roll(1, 0) if len(batch) > 1 else None)
        attack = recipe.model_copy(update={"steps": steps})
        eps = torch.tensor(budgets, device=device) / 255
        attacked = run_attack(attack, goal, clean, eps=eps, seed=seed + turn).levels.cpu()
        yield from map(Pair, batch, map(to_pil_image, attacked), budgets, strict=True)


def with_variants(pairs: Sequence[Pair], seed: int) -> Iterator[Pair]:
    """Each pair, then a copy that is weakened or tiled with others, with one file history for both sides."""
    rng = np.random.default_rng(seed)
    for index, pair in enumerate(pairs):
        yield pair
        if index % 3 == 2:
            # Four in a square look like an attack made at twice the size.
            group = [pair, *(pick(rng, pairs) for _ in range(3))]
            pair = Pair(_tiled([p.clean for p in group]), _tiled([p.attacked for p in group]), pair.budget)
        else:
            share = rng.uniform(0.5, 1)
            pair = Pair(pair.clean, Image.blend(pair.clean, pair.attacked, share), share * pair.budget)
        history = draw_history(rng, pair.budget / 16)
        yield Pair(history(pair.clean), history(pair.attacked), pair.budget)


def look_alikes(pictures: Iterable[Image.Image], seed: int) -> Iterator[Image.Image]:
    """Clean pictures with harmless fine texture added."""
    rng = np.random.default_rng(seed)
    treatments = [*TREATMENTS.values(), TREATMENTS["added noise"], TREATMENTS["added noise"]]
    for picture, treatment in zip(pictures, cycle(treatments)):
        square = ImageOps.fit(picture, (SIDE, SIDE))
        # At full strength they cost recall on textured pictures.
        yield Image.blend(square, treatment(square, rng), 0.5)


def _tiled(pictures: Sequence[Image.Image]) -> Image.Image:
    square = Image.new("RGB", (2 * SIDE, 2 * SIDE))
    for index, picture in enumerate(pictures):
        square.paste(picture, (index % 2 * SIDE, index // 2 * SIDE))
    return square
