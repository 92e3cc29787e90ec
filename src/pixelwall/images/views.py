"""Cutting a picture into the views that a detector looks at. Views are uint8 arrays [height, width, 3]."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pixelwall.core.verdict import Box

View = NDArray[np.uint8]

MIN_SIDE = 32
"""A thinner picture holds too little to score at its own size; only its stretched view is scanned."""


def whole_view(picture: Image.Image, side: int) -> View:
    """The picture stretched to a square, much as most models first see it."""
    return np.array(picture.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3.0))


def pyramid(picture: Image.Image, side: int) -> Iterator[tuple[int, Image.Image]]:
    """The picture at its own size and at each halving that shows more than `whole_view`, with the factor."""
    if picture.size == (side, side) or min(picture.size) < MIN_SIDE:
        return
    factor = 1
    yield factor, picture
    while max(picture.size) > 2.5 * side and min(picture.size) >= side:
        factor, picture = factor * 2, picture.reduce(2)
        yield factor, picture


def cut(picture: Image.Image, box: Box, width: int, height: int) -> View:
    """The box, filled out to the given size with mirror images, which keep its texture. Read-only."""
    view = np.asarray(picture.crop(box))
    below, beside = height - view.shape[0], width - view.shape[1]
    return np.pad(view, ((0, below), (0, beside), (0, 0)), mode="symmetric") if below or beside else view


def window_at(picture: Image.Image, x: float, y: float, side: int) -> Box:
    """The window nearest to being centred on a point that stays inside the picture."""
    left = max(0, min(round(x - side / 2), picture.width - side))
    top = max(0, min(round(y - side / 2), picture.height - side))
    return Box(left, top, min(left + side, picture.width), min(top + side, picture.height))


def tile_rows(picture: Image.Image, side: int) -> Iterator[list[Box]]:
    """Boxes of at most `side` pixels that cover the picture, a row at a time."""
    for top in range(0, picture.height, side):
        bottom = min(top + side, picture.height)
        yield [
            Box(left, top, min(left + side, picture.width), bottom) for left in range(0, picture.width, side)
        ]
