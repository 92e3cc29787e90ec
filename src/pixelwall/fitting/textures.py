"""Busy, colourful textures to lay over both classes of picture.

Fitted on smooth pictures alone, such as X-rays, a detector learns that any fine detail is an attack.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageStat

from pixelwall.fitting.distortions import log_uniform, pick, to_picture
from pixelwall.fitting.shipped.rendered import pattern
from pixelwall.fitting.treatments import noise_field

MOST = 24
"""Of each class."""
_SIDE = 224
_PIECES = 4


def textured(pictures: Iterable[Image.Image], seed: int) -> Iterator[Image.Image]:
    """The first pictures, each with a texture added, which leaves a perturbation at full strength.

    A seed always gives the same textures in the same order, so that they tell nothing of the class.
    """
    for index, picture in enumerate(islice(pictures, MOST)):
        level = round(np.mean(ImageStat.Stat(picture).mean))
        yield ImageChops.add(picture, _collage(seed, index).resize(picture.size), offset=-level)


@lru_cache(MOST)
def _collage(seed: int, index: int) -> Image.Image:
    rng = np.random.default_rng([seed, index])
    side = pick(rng, (_SIDE, 2 * _SIDE))
    tone, saturation = rng.uniform(70, 180), log_uniform(rng, 10, 70)
    pixels = _material(rng, side, tone, saturation)
    for _ in range(_PIECES - 1):
        pixels = np.where(_fractal(rng, side, 1, 1.2) > 0.4, _material(rng, side, tone, saturation), pixels)
    return to_picture(pixels).resize((_SIDE, _SIDE))


def _material(rng: Generator, side: int, tone: float, saturation: float) -> np.ndarray:
    """Shapes or cloth, or else a rough surface such as grass or gravel."""
    if rng.random() < 0.4:
        colours = to_picture(128 + 50 * _fractal(rng, _SIDE // 2, 3, 1))
        return np.asarray(pattern(rng, (side, side), [colours]), np.float32)
    slope = rng.uniform(-0.6, 0.5)
    light = _fractal(rng, side, 1, slope) * log_uniform(rng, 12, 60) * rng.uniform(0.6, 1.3, 3)
    tint = _fractal(rng, side, 3, slope + 0.3) * log_uniform(rng, 2, 16)
    return tone + rng.normal(0, 25) + rng.normal(0, saturation, 3) + light + tint


def _fractal(rng: Generator, side: int, channels: int, slope: float) -> np.ndarray:
    """Noise of unit deviation, whose octaves grow by `2 ** slope` from fine to coarse."""
    octaves = [noise_field(rng, (side, side), 2**n, channels) * 2 ** (n * slope) for n in range(7)]
    total = np.sum(octaves, axis=0)
    return total / total.std()
