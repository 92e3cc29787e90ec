"""One more look at a picture, from an angle that only the holder of a secret can foresee.

The angle is drawn from the secret and the pixels. So a retry gets the same verdict, and since every
picture gets a fresh draw, the false-alarm rate does not depend on which secret is used.
"""

import hmac
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from pixelwall.core.engine import Measurement
from pixelwall.core.verdict import Box
from pixelwall.firewall.sweep import to_levels
from pixelwall.firewall.windows import WindowViews
from pixelwall.images.views import MIN_SIDE, View, cut, whole_view, window_at

_SPAN = (0.7, 1.1)
"""How much of a window's side a look takes in."""
_SHIFT = 0.2


def keyed_view(pixels: Tensor, draws: Sequence[Generator]) -> Tensor:
    """Squares [batch, 3, side, side] turned, mirrored, zoomed, moved and recoloured. It has a gradient."""

    def affine(rng: Generator) -> list[list[float]]:
        angle, span, mirror = rng.uniform(0, math.tau), rng.uniform(*_SPAN), rng.choice([-1, 1])
        cos, sin = span * math.cos(angle), span * math.sin(angle)
        x, y = rng.uniform(-_SHIFT, _SHIFT, 2)
        return [[mirror * cos, -sin, x], [mirror * sin, cos, y]]

    grid = functional.affine_grid(
        pixels.new_tensor([affine(rng) for rng in draws]), list(pixels.shape), False
    )
    moved = functional.grid_sample(pixels, grid, "bicubic", "reflection", align_corners=False)
    orders = torch.tensor([rng.permutation(3).tolist() for rng in draws], device=pixels.device)
    return moved.take_along_dim(orders[..., None, None], 1).clamp(0, 1)


class KeyedLook:
    def __init__(self, engine: WindowViews, secret: str, offset: float) -> None:
        # The referee never learned from turned and recoloured views, and would acquit attacks in them.
        self._engine, self._offset = engine.thorough().without_appeals(), offset
        self._key = secret.encode(errors="surrogateescape")

    @property
    def fingerprint(self) -> str:
        """Tells replicas with different secrets apart."""
        return hmac.digest(self._key, b"fingerprint", "sha256").hex()[:8]

    @torch.inference_mode()
    def measure(self, picture: Image, public: float) -> Measurement:
        """Of the whole picture and, as an attacker can fool the screen too, of one window drawn blindly.

        `public` is its score without the secret. A clean picture looks much the same from any angle, so a
        score that was driven far down gives itself away.
        """
        side = self._engine.settings.side
        whole = whole_view(picture, side)
        # Keyed on the shrunken view, so that a change too small to show there buys no fresh draw.
        rng = np.random.default_rng(list(hmac.digest(self._key, whole.tobytes(), "sha256")))
        views: list[tuple[View, Box]] = [(whole, Box(0, 0, *picture.size))]
        if max(picture.size) > 2 * side and min(picture.size) >= MIN_SIDE:
            x, y = rng.uniform(0, picture.size)
            box = window_at(picture, x, y, side)
            views.append((cut(picture, box, side, side), box))
        pixels = to_levels([view for view, _ in views], self._engine.device) / 255
        gap = self._engine.settings.keyed_gap
        offset = self._offset if gap is None else min(self._offset, public + gap)
        found = self._engine.measure_pixels(keyed_view(pixels, [rng] * len(views)), offset)
        worst = int(np.argmax([each.score for each in found]))  # A NaN comes first.
        score = found[worst].score
        if score <= 0:  # Small gaps are ordinary, and must not hold a low calibrated threshold up.
            score += offset - self._offset
        return Measurement(score=score, kind=found[worst].kind, region=views[worst][1])
