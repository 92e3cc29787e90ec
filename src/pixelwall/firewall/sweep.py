"""Running the screen over a picture of any size, and finding the most suspect places in its map."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from pixelwall.core.verdict import Box
from pixelwall.detectors.window_net import WindowNet
from pixelwall.images.views import View, cut, tile_rows

_TILE = 512
"""Tiles this large keep their activations in a CPU's cache."""
_TILE_STEP = 64
"""Edge tiles are filled out to a multiple of this: each new shape costs a kernel compilation."""
_SPOT, _SURROUND = 5, 41
"""In cells: what `outliers` compares."""


class Peak(NamedTuple):
    priority: float
    x: float
    y: float


def to_levels(views: Sequence[View], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(views)).to(device).permute(0, 3, 1, 2)


def sweep(net: WindowNet, picture: Image, device: torch.device) -> Tensor:
    """The screen's votes [1, kinds, rows, columns]."""

    def votes(box: Box) -> Tensor:
        sides = (box.right - box.left, box.bottom - box.top)
        tile = cut(picture, box, *(math.ceil(side / _TILE_STEP) * _TILE_STEP for side in sides))
        return net.screen_votes(to_levels([tile], device))

    grid = torch.cat([torch.cat([votes(box) for box in row], 3) for row in tile_rows(picture, _TILE)], 2)
    cell = net.screen.cell
    return grid[..., : math.ceil(picture.height / cell), : math.ceil(picture.width / cell)].cpu()


def peaks(net: WindowNet, votes: Tensor, count: int) -> Iterator[Peak]:
    """The centres of the best regions, in pixels, half a window or more apart."""
    cell = net.screen.cell
    priority = np.full(votes.shape[-2:], -np.inf, np.float32)
    for search in net.settings.searches:
        scores = net.region_scores(votes, search, cell)[0].numpy()
        top, left = (
            (whole - part + 1) // 2 for whole, part in zip(priority.shape, scores.shape, strict=True)
        )
        centres = priority[top : top + scores.shape[0], left : left + scores.shape[1]]
        np.maximum(centres, scores, out=centres)
    for value, row, column in _highest(priority, count, reach=net.settings.side // cell // 2):
        yield Peak(value, column * cell, row * cell)


def outliers(net: WindowNet, votes: Tensor, count: int) -> Iterator[Peak]:
    """As `peaks`, but favouring spots that stand out from their surroundings.

    In a large photo, one field of gravel or leaves would otherwise take every window.
    """
    cell = net.screen.cell
    window, evidence = net.settings.side // cell, net.evidence(votes)
    priority = (blurred(evidence, _SPOT) - blurred(evidence, _SURROUND) / 2)[0].numpy()
    whole, slack = blurred(evidence, window - 1)[0].numpy(), (window - _SPOT + 1) // 2
    for value, row, column in _highest(priority, count, reach=window // 2):
        # Of the windows that hold the spot, the one that holds most evidence.
        top, left = max(0, row - slack), max(0, column - slack)
        near = whole[top : row + slack + 1, left : column + slack + 1]
        down, across = divmod(int(near.argmax()), near.shape[1])
        yield Peak(value, (left + across + 0.5) * cell, (top + down + 0.5) * cell)


def blurred(maps: Tensor, side: int) -> Tensor:
    """Means over squares of an odd side, centred on each cell."""
    padded = functional.pad(maps, (side // 2,) * 4, mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, (side, 1), stride=1), (1, side), stride=1)


def _highest(priority: np.ndarray, count: int, reach: int) -> Iterator[tuple[float, int, int]]:
    for _ in range(count):
        row, column = divmod(int(priority.argmax()), priority.shape[1])
        if priority[row, column] == -np.inf:
            return
        yield float(priority[row, column]), row, column
        priority[max(0, row - reach) : row + reach + 1, max(0, column - reach) : column + reach + 1] = -np.inf
