"""Scaling attacks: a large picture that turns into other content when shrunk without antialiasing.

Such a shrinker reads only a lattice of pixels, so the attack is a lattice of dots. The size that it aims at
need not be known: the dots' spacing gives it away. Halftone, dithering and fabric are lattices too, but
every part of their cell varies, whereas an attack changes one part and leaves the rest in agreement.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

SMALLEST_TARGET = 48
"""The smallest side that an attack is taken to aim at. Each side must also shrink by 2 or more."""

_STRIP_ROWS = 32
_SPECTRAL_PEAKS = 16
_MIN_CONTRAST = 3.0  # Of a comb against the rest of its profile, in standard errors.
_SAMPLE = 192  # The most cells a side that are compared.
_WINDOW = 8  # In pairs of cells.
_CLOSER_LOOKS = 16
# Set between attacks and clean lattices on pictures other than those in docs/images.md.
_TEXTURE_WEIGHT, _SHAPE_WEIGHT, _FLOOR = 3.0, 3.5, 10.0


class _Comb(NamedTuple):
    """Along one side, a shrinker reads the pixels at `floor(offset + step * i)` for i below `cells`."""

    cells: int
    step: float
    offset: float

    def positions(self) -> np.ndarray:
        return (self.offset + self.step * np.arange(self.cells)).astype(int)


def scaling_evidence(picture: Image.Image) -> float:
    """Above 1 if this RGB picture holds a scaling attack; 0 if it has no lattice at all."""
    evidence = 0.0
    for across, down in _lattices(picture, part=True):
        evidence = max(evidence, _hidden_content(picture, across, down))
        if evidence > 1:
            break
    return evidence


def hidden_view(picture: Image.Image) -> Image.Image | None:
    """The pixels on the best-fitting lattice: what the shrinker shows, roughly so if it interpolates."""
    return next((_read(picture, *combs) for combs in _lattices(picture, part=False)), None)


def _lattices(picture: Image.Image, *, part: bool) -> Iterable[tuple[_Comb, ...]]:
    """Combs across and down, best first: whole, or only the `part` with the most dots."""
    if min(picture.size) < 2 * SMALLEST_TARGET:
        return ()
    sides = []
    for profile in map(_detrended, _dot_profiles(picture)):
        if not (combs := _likely_combs(profile)):
            return ()
        sides.append([_busiest(comb, profile) for comb in combs] if part else combs)
    return product(*sides)


def _dot_profiles(picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """By column and by row, how much pixels differ from both their left and upper neighbours.

    Lines and edges differ from only one. Strips take the channels in turn: that is as cheap as grey, and
    no mix of colours is invisible to it.
    """
    width, height = picture.size
    columns, rows = np.zeros(width), np.zeros(height)
    for turn, top in enumerate(range(1, height, _STRIP_ROWS)):
        strip = picture.crop((0, top - 1, width, min(top + _STRIP_ROWS, height)))
        band = np.frombuffer(strip.tobytes("raw", "RGB"[turn % 3]), np.uint8).reshape(-1, width)
        here = band[1:, 1:]
        dots = np.minimum(_distance(here, band[1:, :-1]), _distance(here, band[:-1, 1:]))
        # Squared, so that a few strong dots outweigh much texture; divided, so that a column fits 16 bits.
        dots = np.square(dots, dtype=np.uint16) // _STRIP_ROWS
        columns[1:] += dots.sum(0, dtype=np.uint16)
        rows[top : top + len(dots)] = dots.sum(1, dtype=np.uint32)
    return columns, rows


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first, second) - np.minimum(first, second)


def _detrended(profile: np.ndarray) -> np.ndarray:
    """Less its running mean, over the widest spacing that a comb can have."""
    reach = len(profile) // SMALLEST_TARGET
    return profile - _running_sum(np.pad(profile, reach, mode="reflect"), 2 * reach + 1) / (2 * reach + 1)


def _running_sum(values: np.ndarray, length: int) -> np.ndarray:
    totals = np.concatenate([[0], values.cumsum()])
    return totals[length:] - totals[:-length]


def _likely_combs(profile: np.ndarray) -> list[_Comb]:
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

    def contrast(comb: _Comb) -> float:
        at = comb.positions()
        return max(profile[at].sum(), paired[at].sum()) / comb.cells**0.5

    scored = {comb: contrast(comb) for count in sorted(counts) for comb in _conventions(len(profile), count)}
    least = _MIN_CONTRAST * profile.std()
    return [comb for comb in sorted(scored, key=scored.__getitem__, reverse=True)[:2] if scored[comb] > least]


def _conventions(length: int, count: int) -> Iterator[_Comb]:
    step, tiny = length / count, 1e-6
    yield _Comb(count, step, step / 2 + tiny)  # Cell centres: Pillow's nearest; bilinear and bicubic.
    yield _Comb(count, step, tiny)  # Cell corners: nearest in OpenCV and torch.
    yield _Comb(count, (length - 1) / (count - 1), 0.5)  # `align_corners=True`.


def _busiest(comb: _Comb, profile: np.ndarray) -> _Comb:
    """The stretch of the comb with the most dots, which bounds the cost of comparing."""
    count = min(comb.cells, _SAMPLE)
    at = comb.positions()
    start = int(_running_sum(np.maximum(profile[at], profile[at - 1]), count).argmax())
    return _Comb(count, comb.step, comb.offset + start * comb.step)


def _read(picture: Image.Image, across: _Comb, down: _Comb) -> Image.Image:
    # Pillow maps the centre of each output pixel, hence the half steps.
    affine = (across.step, 0, across.offset - across.step / 2, 0, down.step, down.offset - down.step / 2)
    return picture.transform((across.cells, down.cells), Image.Transform.AFFINE, affine)


def _hidden_content(picture: Image.Image, across: _Comb, down: _Comb) -> float:
    """Content on the lattice in the most telling window, against what the points midway between show."""
    halves = (_Comb(2 * comb.cells - 1, comb.step / 2, comb.offset) for comb in (across, down))
    grid = np.asarray(_read(picture, *halves)).transpose(2, 0, 1)
    on, beside, below, between = (
        grid[:, y::2, x::2].astype(np.float32, order="C") for y in (0, 1) for x in (0, 1)
    )
    around = (beside[:, :, 1:] + beside[:, :, :-1])[:, 1:-1] + (below[:, 1:] + below[:, :-1])[:, :, 1:-1]
    vertical, horizontal = (beside[:, 1:] + beside[:, :-1]) / 2, (below[:, :, 1:] + below[:, :, :-1]) / 2
    # Content outlasts pooling, and aliasing does not.
    hidden = _pooled(on[:, 1:-1, 1:-1] - around / 4, 2)
    controls = [
        _pooled(each[:, 1:, 1:], 2) for each in (between - (vertical + horizontal) / 2, vertical - horizontal)
    ]

    content = np.sqrt((_windowed(hidden**2) - _windowed(hidden) ** 2).clip(0))
    texture = np.sqrt(np.maximum(*(_windowed(each**2) for each in controls)))
    # One window of a halftone can pass for an attack, but at other tones its midway points have dots too.
    midway_dots = max(np.abs(_windowed(each)).max() for each in controls)
    allowed = _TEXTURE_WEIGHT * texture + midway_dots + _FLOOR
    ratios = content / allowed
    if ratios.max() <= 1:
        return float(ratios.max())

    best = np.unravel_index(np.argsort(-ratios, axis=None)[:_CLOSER_LOOKS], content.shape)
    windows = sliding_window_view(hidden, (_WINDOW, _WINDOW), axis=(1, 2))[
        :, :: _WINDOW // 2, :: _WINDOW // 2
    ]
    return float(
        (np.minimum(content[best], _SHAPE_WEIGHT * _shapeliness(windows[best])) / allowed[best]).max()
    )


def _shapeliness(windows: np.ndarray) -> np.ndarray:
    """What is left of each window beyond stripes and one rectangle, such as a card lying on dotted paper."""
    windows = windows - windows.mean(1, keepdims=True)
    strengths = np.linalg.svd(windows - windows.mean(2, keepdims=True), compute_uv=False)
    return np.linalg.norm(strengths[:, 1:], axis=1) / _WINDOW


def _pooled(planes: np.ndarray, side: int) -> np.ndarray:
    height, width = (length - length % side for length in planes.shape[1:])
    rows = sum(planes[:, start:height:side] for start in range(side))
    return np.asarray(sum(rows[:, :, start:width:side] for start in range(side))) / side**2


def _windowed(planes: np.ndarray) -> np.ndarray:
    """Means over half-overlapping windows."""
    cells = _pooled(planes, _WINDOW // 2)
    return (cells[:, 1:, 1:] + cells[:, :-1, 1:] + cells[:, 1:, :-1] + cells[:, :-1, :-1]) / 4
