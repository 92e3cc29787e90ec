"""Scaling attacks: a large picture that turns into other content when shrunk without antialiasing.

Such a shrinker reads only a lattice of pixels, so the attack is a lattice of dots. The size that it aims at
need not be known: the dots' spacing gives it away. Halftone, dithering and fabric are lattices too, but
every part of their cell varies, whereas an attack changes one part and leaves the rest in agreement.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from pixelwall.images.lattice import Comb, Side, find_lattices, read_lattice

_WINDOW = 8  # In pairs of cells.
_CLOSER_LOOKS = 32
# Chosen between attacks and honest lattices, on other pictures than those that docs/images.md reports on.
_TEXTURE_WEIGHT, _SHAPE_WEIGHT, _FLOOR = 3.0, 4.0, 7.0
_SPILL = 0.3  # The share of an interpolating attack's dots that lands on the midway points.


def scaling_evidence(picture: Image.Image) -> float:
    """Above 1 if this RGB picture holds a scaling attack; 0 if it has no lattice at all."""
    evidence = 0.0
    for across, down in find_lattices(picture):
        evidence = max(evidence, _hidden_content(picture, across, down))
        if evidence > 1:
            break
    return evidence


def hidden_view(picture: Image.Image) -> Image.Image | None:
    """The pixels on the best-fitting lattice: what the shrinker shows, roughly so if it interpolates."""
    return next(
        (read_lattice(picture, across.whole, down.whole) for across, down in find_lattices(picture)), None
    )


def _hidden_content(picture: Image.Image, across: Side, down: Side) -> float:
    """Content on the lattice in the most telling window, against what the points midway between show."""
    hidden, controls = _departures(picture, across.busiest, down.busiest)
    content = np.sqrt((_windowed(hidden**2) - _windowed(hidden) ** 2).clip(0))
    allowed = _FLOOR + _TEXTURE_WEIGHT * np.sqrt(np.maximum(*(_windowed(each**2) for each in controls)))
    if (ceiling := float((content / allowed).max())) <= 1:
        return ceiling

    # One window of a halftone can pass for an attack, but at other tones its midway points have dots too.
    on, *midway = _tones(picture, across.whole, down.whole)
    spread = np.ptp(midway, axis=0)
    if max(across.whole.step, down.whole.step) < 2.1 or picture.getcolors(256):  # The marks of dithering.
        allowed += 2 * max(spread.max(), *(np.abs(_windowed(each)).max() for each in controls))
    else:
        allowed += max(0, (spread - _SPILL * np.abs(on - np.mean(midway, axis=0))).max())

    best = np.unravel_index(np.argsort(-content / allowed, axis=None)[:_CLOSER_LOOKS], content.shape)
    windows = sliding_window_view(hidden, (_WINDOW, _WINDOW), axis=(1, 2))[
        :, :: _WINDOW // 2, :: _WINDOW // 2
    ]
    return float(
        (np.minimum(content[best], _SHAPE_WEIGHT * _shapeliness(windows[best])) / allowed[best]).max()
    )


def _departures(picture: Image.Image, across: Comb, down: Comb) -> tuple[np.ndarray, list[np.ndarray]]:
    """How the lattice differs from the midway points around it, and two controls made of those alone."""
    grid = _planes(
        picture, *(Comb(2 * comb.cells - 1, comb.step / 2, comb.offset) for comb in (across, down))
    )
    on, beside, below, between = (
        grid[:, y::2, x::2].astype(np.int16, order="C") for y in (0, 1) for x in (0, 1)
    )
    around = (beside[:, :, 1:] + beside[:, :, :-1])[:, 1:-1] + (below[:, 1:] + below[:, :-1])[:, :, 1:-1]
    vertical, horizontal = beside[:, 1:] + beside[:, :-1], below[:, :, 1:] + below[:, :, :-1]
    controls = 4 * between - vertical - horizontal, 2 * (vertical - horizontal)
    # Content outlasts pooling, and aliasing does not.
    return _pooled(4 * on[:, 1:-1, 1:-1] - around, 2) / 4, [
        _pooled(each[:, 1:, 1:], 2) / 4 for each in controls
    ]


def _tones(picture: Image.Image, across: Comb, down: Comb) -> Iterator[np.ndarray]:
    """Coarse means over the whole picture: on the lattice, then at each of the three midway points."""

    def sparse(comb: Comb, shift: float) -> Comb:
        stride = (comb.cells - 1) // 128 | 1  # Odd, so that it visits every part of a dither matrix.
        return Comb((comb.cells - 1) // stride, comb.step * stride, comb.offset + shift * comb.step)

    for x, y in product((0, 0.5), repeat=2):
        yield _windowed(_pooled(_planes(picture, sparse(across, x), sparse(down, y)).astype(np.int16), 3))


def _planes(picture: Image.Image, across: Comb, down: Comb) -> np.ndarray:
    return np.asarray(read_lattice(picture, across, down)).transpose(2, 0, 1)


def _shapeliness(windows: np.ndarray) -> np.ndarray:
    """What is left of each window beyond stripes and one rectangle, such as a card lying on dotted paper."""
    windows = windows - windows.mean(1, keepdims=True)
    strengths = np.linalg.svd(windows - windows.mean(2, keepdims=True), compute_uv=False)
    return np.linalg.norm(strengths[:, 1:], axis=1) / _WINDOW


def _pooled(planes: np.ndarray, side: int) -> np.ndarray:
    height, width = (length - length % side for length in planes.shape[1:])
    rows = reduce(np.add, (planes[:, start:height:side] for start in range(side)))
    return reduce(np.add, (rows[:, :, start:width:side] for start in range(side))) / np.float32(side**2)


def _windowed(planes: np.ndarray) -> np.ndarray:
    """Means over half-overlapping windows."""
    cells = _pooled(planes, _WINDOW // 2)
    return (cells[:, 1:, 1:] + cells[:, :-1, 1:] + cells[:, 1:, :-1] + cells[:, :-1, :-1]) / 4
