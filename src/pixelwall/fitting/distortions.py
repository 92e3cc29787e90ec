"""File histories: what saving and resizing do to a picture on its way to the firewall.

One history is drawn for a pair and applied to both of its pictures, so that it tells a detector nothing.
"""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

History = Callable[[Image.Image], Image.Image]

RESAMPLERS = (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS)


def pick[T](rng: Generator, options: Sequence[T], weights: Sequence[float] | None = None) -> T:
    """`Generator.choice` without its conversion of the options to an array."""
    chances = None if weights is None else np.divide(weights, sum(weights))
    return options[rng.choice(len(options), p=chances)]


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def to_picture(values: np.ndarray) -> Image.Image:
    """Rounds and clips an array of grey levels."""
    return Image.fromarray(np.clip(values + 0.5, 0, 255).astype(np.uint8)).convert("RGB")


def resaved(picture: Image.Image, format: str, **options: Any) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, format, **options)
    return Image.open(file).convert("RGB")


def greyscale(picture: Image.Image) -> Image.Image:
    return picture.convert("L").convert("RGB")


def draw_history(rng: Generator, harshness: float) -> History:
    """A random history that keeps a picture's size.

    `harshness` runs from 0, which a perturbation of 2/255 survives, to 1, for 16/255. A history that
    erased the attack would teach the detector to flag clean pictures.
    """
    quality = int(rng.uniform(97 - 62 * harshness, 98))
    subsampling = int(rng.choice([0, 2, 2, 2]))
    shift = (rng.integers(0, 16, 2) * rng.integers(2)).tolist()
    radius = rng.uniform(0.3, 0.3 + 0.6 * harshness)
    seed, deviation = rng.integers(2**32), rng.uniform(0, 8 * harshness)

    def jpeg(picture: Image.Image) -> Image.Image:
        # Windows are cut after decoding, so the block grid may lie anywhere in all but the first.
        moved = Image.fromarray(
            np.pad(np.asarray(picture), ((shift[0], 0), (shift[1], 0), (0, 0)), mode="symmetric")
        )
        saved = resaved(moved, "JPEG", quality=quality, subsampling=subsampling)
        return saved.crop((shift[1], shift[0], moved.width, moved.height))

    def grain(picture: Image.Image) -> Image.Image:
        noise = np.random.default_rng(seed).standard_normal((picture.height, picture.width, 3), np.float32)
        return to_picture(np.asarray(picture) + deviation * noise)

    chances: list[tuple[float, History]] = [
        (0.10 * harshness, greyscale),
        (0.05, lambda picture: picture.filter(ImageFilter.GaussianBlur(radius))),
        (0.04, lambda picture: picture.filter(ImageFilter.SHARPEN)),
        (0.06, grain),
        (0.03 * harshness, lambda picture: picture.quantize(256, Image.Quantize.FASTOCTREE).convert("RGB")),
        (0.10 * harshness, lambda picture: resaved(picture, "WEBP", quality=max(quality, 50), method=1)),
        (0.45 * harshness, jpeg),
    ]
    steps = [step for chance, step in chances if rng.random() < chance]

    def history(picture: Image.Image) -> Image.Image:
        for step in steps:
            picture = step(picture)
        return picture

    return history
