"""The image-scaling attack: a large picture that becomes another when shrunk without antialiasing."""

from typing import Literal, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pixelwall.core.errors import UsageError

Shrinker = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]
"""As torch names them. OpenCV agrees on all but the second, which is Pillow's `NEAREST`."""

SHRINKERS: tuple[Shrinker, ...] = get_args(Shrinker)


def hide_by_scaling(
    cover: Image.Image, target: Image.Image, shrinker: Shrinker, *, steps: int = 8
) -> Image.Image:
    """The picture nearest to `cover` that `shrinker` turns into `target`, at the target's size.

    Shrinking is linear, so this alternates the least change that gives the target with clipping to 8 bits.
    """
    if shrinker not in SHRINKERS:
        raise UsageError(f"unknown shrinker {shrinker!r}; choose from {', '.join(SHRINKERS)}")
    if target.width >= cover.width or target.height >= cover.height:
        raise UsageError("the target must be smaller than the cover on both sides")
    rows, down = _weights(cover.height, target.height, shrinker)
    columns, across = _weights(cover.width, target.width, shrinker)
    up, back = (torch.linalg.solve(weights @ weights.T, weights).T for weights in (down, across))
    pixels = torch.from_numpy(np.array(cover.convert("RGB")))
    wanted = torch.from_numpy(np.array(target.convert("RGB"))).permute(2, 0, 1)
    read = pixels[rows[:, None], columns].permute(2, 0, 1).float()
    for _ in range(1 if shrinker.startswith("nearest") else steps):
        read = (read + up @ (wanted - down @ read @ across.T) @ back.T).clamp(0, 255)
    pixels[rows[:, None], columns] = read.round().byte().permute(1, 2, 0)
    return Image.fromarray(pixels.numpy())


def _weights(length: int, shrunk: int, shrinker: Shrinker) -> tuple[Tensor, Tensor]:
    """The positions along one side that the shrinker reads, and its weights [shrunk, positions] on them."""
    weights = functional.interpolate(torch.eye(length)[None, None], (shrunk, length), mode=shrinker)[0, 0]
    (positions,) = weights.any(0).nonzero(as_tuple=True)
    return positions, weights[:, positions]
