"""Puts image tokens back where they came from in the picture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from pixelwall.models.adapter import Adapter
from pixelwall.models.attention import PROBE_PREFIX
from pixelwall.models.preprocessing import mean_and_std


class TokenMap(NamedTuple):
    """One view."""

    box: tuple[float, float, float, float]
    """Left, top, right and bottom, as fractions of the picture."""
    grids: dict[str, Tensor]
    """Each layer's tokens [rows, columns, width]."""


def token_maps(adapter: Adapter, picture: Image.Image, layers: Sequence[str]) -> list[TokenMap] | None:
    """Every view of a picture, or None if some layer's tokens have no place in it."""
    if any(layer.startswith(PROBE_PREFIX) for layer in layers):
        return None
    # Preprocessing a picture whose colours are its coordinates shows what any crop or tiling does.
    inputs = adapter.inputs([_coordinates(picture.size)])
    mean, std = mean_and_std(adapter.preprocessing)
    views = adapter.family.view_pixels(inputs).float().cpu() * std + mean
    height, width = views.shape[-2:]
    grids = {}
    for layer, tokens in adapter.activations([picture], layers)[0].items():
        ordered = adapter.family.to_raster(adapter.family.point(layer), tokens, inputs)
        rows = max(1, round(math.sqrt(tokens.shape[1] * height / width)))
        columns = max(1, round(rows * width / height))
        if ordered is None or rows * columns != tokens.shape[1]:
            return None
        grids[layer] = ordered.unflatten(1, (rows, columns))
    corners = zip(
        views[:, :2].amin((2, 3)).clamp(0, 1).tolist(),
        views[:, :2].amax((2, 3)).clamp(0, 1).tolist(),
        strict=True,
    )
    return [
        TokenMap((left, top, right, bottom), {layer: grid[index] for layer, grid in grids.items()})
        for index, ((left, top), (right, bottom)) in enumerate(corners)
    ]


def _coordinates(size: tuple[int, int]) -> Image.Image:
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[..., 0] = np.linspace(0, 255, size[0]).round()
    pixels[..., 1] = np.linspace(0, 255, size[1]).round()[:, None]
    return Image.fromarray(pixels)
