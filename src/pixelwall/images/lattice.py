"""Finding the lattice of pixels that a shrinker without antialiasing would read, from the dots left on it."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

SMALLEST_TARGET = 48
"""The smallest side that an attack is taken to aim at. Each side must also shrink by 2 or more."""

_STRIP_ROWS = 32
_SPECTRAL_PEAKS = 16
_MIN_CONTRAST = 3.0  # Of a comb against the rest of its profile, in standard errors.
_SAMPLE = 192  # The most cells a side that are compared.


class Comb(NamedTuple):
    """Along one side, a shrinker reads the pixels at `floor(offset + step * i)` for i below `cells`."""

    cells: int
    step: float
    offset: float

    def positions(self) -> np.ndarray:
        return (self.offset + self.step * np.arange(self.cells)).astype(int)


class Side(NamedTuple):
    whole: Comb
    busiest: Comb


def find_lattices(picture: Image.Image) -> Iterable[tuple[Side, ...]]:
    """Across and down, best first."""
    if min(picture.size) < 2 * SMALLEST_TARGET:
        return ()
    sides = []
    for profile in map(_detrended, _dot_profiles(picture)):
        if not (combs := _likely_combs(profile)):
            return ()
        sides.append([Side(comb, _busiest(comb, profile)) for comb in combs])
    return product(*sides)


def _dot_profiles(picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """By column and by row, the strength of dots up to two pixels wide, each counted at its first pixel.

    Strips take the channels in turn: that is as cheap as grey, and no mix of colours is invisible to it.
    """
    width, height = picture.size
    columns, rows = np.zeros(width), np.zeros(height)
    for turn, top in enumerate(range(1, height - 2, _STRIP_ROWS)):
        strip = picture.crop((0, top - 1, width, min(top + _STRIP_ROWS + 2, height)))
        band = np.frombuffer(strip.tobytes("raw", "RGB"[turn % 3]), np.uint8).reshape(-1, width)
        dots = np.minimum(_stands_out(band[:, 1:-2]), _stands_out(band[1:-2].T).T)
        # Squared, so that a few strong dots outweigh much texture; divided, so that a column fits 16 bits.
        dots = np.square(dots, dtype=np.uint16) // _STRIP_ROWS
        columns[1:-2] += dots.sum(0, dtype=np.uint16)
        rows[top : top + len(dots)] = dots.sum(1, dtype=np.uint32)
    return columns, rows


def _stands_out(band: np.ndarray) -> np.ndarray:
    """Along the first axis, from the pixel before and from one of the next two. Edges and strokes do not."""
    steps = _distance(band[1:-1], band[:-2])
    return np.minimum(steps[:-1], np.maximum(steps[1:], _distance(band[1:-2], band[3:])))


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first, second) - np.minimum(first, second)


def _detrended(profile: np.ndarray) -> np.ndarray:
    """Less its running mean, over the widest spacing that a comb can have."""
    reach = len(profile) // SMALLEST_TARGET
    return profile - _running_sum(np.pad(profile, reach, mode="reflect"), 2 * reach + 1) / (2 * reach + 1)


def _running_sum(values: np.ndarray, length: int) -> np.ndarray:
    totals = np.concatenate([[0], values.cumsum()])
    return totals[length:] - totals[:-length]


def _likely_combs(profile: np.ndarray) -> list[Comb]:
    """The combs that fit the profile best, among those at its spectral peaks."""
    spectrum = np.abs(np.fft.rfft(profile))[SMALLEST_TARGET:]
    peaks = (np.argsort(-spectrum)[:_SPECTRAL_PEAKS] + SMALLEST_TARGET).tolist()
    # Sparse dots are as strong at each harmonic as at their own frequency.
    counts = {
        *peaks,
        *(peaks[0] // k for k in range(2, peaks[0] // SMALLEST_TARGET + 1) if peaks[0] % k == 0),
    }
    # An interpolating shrinker's dots are two pixels wide, and show in the profile at their first.
    paired = (profile + np.roll(profile, 1)) / 2**0.5

    def contrast(comb: Comb) -> float:
        at = comb.positions()
        return max(profile[at].sum(), paired[at].sum()) / comb.cells**0.5

    scored = {comb: contrast(comb) for count in sorted(counts) for comb in _conventions(len(profile), count)}
    least = _MIN_CONTRAST * profile.std()
    return [comb for comb in sorted(scored, key=scored.__getitem__, reverse=True)[:2] if scored[comb] > least]


def _conventions(length: int, count: int) -> Iterator[Comb]:
    step, tiny = length / count, 1e-6
    yield Comb(count, step, step / 2 + tiny)  # Cell centres: Pillow's nearest; bilinear and bicubic.
    yield Comb(count, step, tiny)  # Cell corners: nearest in OpenCV and torch.
    yield Comb(count, (length - 1) / (count - 1), 0.5)  # `align_corners=True`.


def _busiest(comb: Comb, profile: np.ndarray) -> Comb:
    """The stretch of the comb with the most dots, which bounds the cost of comparing."""
    count = min(comb.cells, _SAMPLE)
    at = comb.positions()
    start = int(_running_sum(np.maximum(profile[at], profile[at - 1]), count).argmax())
    return Comb(count, comb.step, comb.offset + start * comb.step)


def read_lattice(picture: Image.Image, across: Comb, down: Comb) -> Image.Image:
    # Pillow maps the centre of each output pixel, hence the half steps.
    affine = (across.step, 0, across.offset - across.step / 2, 0, down.step, down.offset - down.step / 2)
    return picture.transform((across.cells, down.cells), Image.Transform.AFFINE, affine)
