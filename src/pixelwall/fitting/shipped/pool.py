"""The `fit` split in memory, as an endless source of clean crops."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from pixelwall.fitting.distortions import log_uniform, pick
from pixelwall.fitting.shipped.corpus import PHOTO_KINDS, files_of, random_crop, seeded
from pixelwall.fitting.shipped.rendered import RENDERERS
from pixelwall.images.load import load_image

_KIND_WEIGHTS = {
    "nips17": 12, "coco": 10, "photo": 8, "large": 3, "large photo": 7, "lossless": 2, "texture": 12,
    "aerial": 4, "medical": 4, "filtered photo": 4, "painting": 3, "screenshot": 3, "procedural art": 6,
    "rendered page": 5, "generated art": 5,
}  # fmt: skip
"""Out of about 100; other kinds weigh 1.5."""


class _Calls(Dataset[Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


def in_parallel[T](make: Callable[[int], T], indices: range, workers: int) -> Iterable[T]:
    """`map` over forked processes, which share the pool's pictures without copying them."""
    context = "fork" if workers else None
    return DataLoader(
        _Calls(make),
        None,
        sampler=indices,
        num_workers=workers,
        collate_fn=_as_it_is,
        multiprocessing_context=context,
    )


def _as_it_is(item: Any) -> Any:
    return item


class CleanPool:
    def __init__(self, corpus: Path, seed: int, rendered: int, workers: int) -> None:
        files = files_of(corpus, "fit")
        self.stickers = [Image.open(path).convert("RGBA") for path in files["sticker"]]
        self.pictures: dict[str, Sequence[Image.Image]] = {
            kind: [load_image(path) for path in paths] for kind, paths in files.items()
        }
        insets = [picture for kind in PHOTO_KINDS for picture in self.pictures.get(kind, [])]
        kinds = list(RENDERERS)

        def render(index: int) -> Image.Image:
            return RENDERERS[kinds[index % len(kinds)]](seeded(seed, "fit", index), (384, 384), insets)

        drawn = list(in_parallel(render, range(rendered * len(kinds)), workers))
        self.pictures |= {kind: drawn[index :: len(kinds)] for index, kind in enumerate(kinds)}
        self._photo_kinds = [kind for kind in PHOTO_KINDS if kind in self.pictures]

    def crop(self, rng: Generator, side: int, *, photo: bool = False) -> Image.Image:
        """A crop at full size, of the whole picture, or of something between."""
        kinds = self._photo_kinds if photo else list(self.pictures)
        picture = pick(rng, self.pictures[pick(rng, kinds, [_KIND_WEIGHTS.get(kind, 1.5) for kind in kinds])])
        whole = side / min(picture.size)
        between = log_uniform(rng, min(whole, 1), max(whole, 1.5))
        return turned(
            random_crop(picture, rng, side, pick(rng, (1.0, whole, between), (4, 4, 2))), rng.integers(8)
        )


def turned(picture: Image.Image, turn: int | np.integer[Any]) -> Image.Image:
    """One of the eight ways to lay a square down."""
    return picture.transpose(Image.Transpose(turn - 1)) if turn else picture
