"""How much a pretrained model's view of a window changes when the window is disturbed.

An attack that transfers between models moves this one too, and lets go of it under blur or noise. Harmless
grain never held it. Nothing here is trained, so it does not depend on which attacks we made.
"""

import hashlib
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_SHRUNK = 3 / 7
_NOISE = 20 / 255
_LEAST = 0.02
"""A blank window barely changes, and its logarithm must not swamp the other evidence."""


def instability(encoder: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """The mean log cosine distance [windows] to a blurred mirror image and to a noisy copy.

    `encoder` gives the class token and then the patch tokens, as [batch, 1 + grid * grid, width].
    """
    side = pixels.shape[-1]
    small = functional.interpolate(pixels, round(side * _SHRUNK), mode="bicubic", antialias=True)
    blurred = functional.interpolate(small, side, mode="bicubic", antialias=True)
    noisy = (pixels + _noise(side).to(pixels.device)).clamp(0, 1)
    plain, mirrored, grainy = encoder(torch.cat([pixels, blurred.flip(3), noisy])).float().chunk(3)
    grid = round((plain.shape[1] - 1) ** 0.5)
    restored = torch.cat(
        [mirrored[:, :1], mirrored[:, 1:].unflatten(1, (grid, grid)).flip(2).flatten(1, 2)], 1
    )
    distances = 1 - functional.cosine_similarity(plain, torch.stack([restored, grainy]), dim=3)
    return torch.cat([distances[..., 0], distances[..., 1:].mean(2)]).clamp_min(_LEAST).log().mean(0)


@cache
def _noise(side: int) -> Tensor:
    """Saved detectors depend on every value, so it uses no library's generator."""
    draws = torch.frombuffer(bytearray(hashlib.shake_128(b"noise").digest(12 * side**2)), dtype=torch.uint8)
    sums = draws.view(4, 3, side, side).float().sum(0)
    return _NOISE * (sums - sums.mean()) / sums.std()
