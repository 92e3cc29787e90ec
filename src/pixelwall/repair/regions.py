"""Repairing part of a picture of any size: which part, and in bounded memory."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageStat
from scipy import ndimage
from torch import Tensor

from pixelwall.core.verdict import Box
from pixelwall.images.views import tile_rows, window_at
from pixelwall.repair.base import AdjustableRepair, PixelRepair
from pixelwall.repair.dither import RAMP

Cells = NDArray[np.bool_]
"""A grid [rows, columns] laid over the whole picture."""

_TILE = 560
_MARGIN = RAMP
"""Context around a tile, so that its edges do not show."""
_SPREAD = 40
"""Pixels. The heat map fades at an attack's rim, and over texture inside it."""
_MOSTLY = 0.4
"""An attack on this share of a picture is taken to cover all of it."""


def hot_cells(heat: Tensor, threshold: float, region: Box | None, size: tuple[int, int]) -> Cells:
    """Where the heat passes the threshold, and the region that the verdict names."""
    return (heat > threshold).numpy() | _cells_of(region, heat.shape[0], heat.shape[1], size)


def around(hot: Cells, size: tuple[int, int]) -> Cells | None:
    """The hot cells with their surroundings. None stands for the whole picture."""
    reach = [math.ceil(_SPREAD * cells / side) for cells, side in zip(hot.shape, size[::-1], strict=True)]
    grown = ndimage.binary_fill_holes(ndimage.maximum_filter(hot, [2 * cells + 1 for cells in reach]))
    return grown if 0 < grown.mean() < _MOSTLY else None


def blot(hot: Cells, region: Box, size: tuple[int, int]) -> Cells | None:
    """The hot cells joined to the region, and one more all round. None if too many for a patch."""
    named = _cells_of(region, hot.shape[0], hot.shape[1], size)
    grown = ndimage.maximum_filter(ndimage.binary_propagation(named, mask=hot), 3)
    return grown if 0 < grown.mean() < _MOSTLY else None


def erased(picture: Image.Image, cells: Cells) -> Image.Image:
    """The cells painted over in the colour around them. Under a patch there is nothing to recover."""
    rim = ndimage.maximum_filter(cells, 3) & ~cells
    colour = ImageStat.Stat(picture, _mask(rim, picture.size)).median
    return Image.composite(Image.new("RGB", picture.size, tuple(colour)), picture, _mask(cells, picture.size))


def repaired(
    picture: Image.Image,
    repair: PixelRepair,
    device: torch.device,
    cells: Cells | None = None,
    shrink: float = 1,
) -> Image.Image:
    """The picture with the box around each group of `cells` repaired, or all of it.

    With `shrink` the repair runs on a smaller copy, to reach an attack that was enlarged.
    """
    result = picture.copy()
    for box in [Box(0, 0, *picture.size)] if cells is None else _boxes(cells, picture.size):
        part = result.crop(box)
        size = (max(1, round(part.width / shrink)), max(1, round(part.height / shrink)))
        small = part.resize(size, Image.Resampling.LANCZOS)
        mended = _in_tiles(small, repair, device, inset=cells is not None, shrunk=shrink != 1)
        result.paste(mended.resize(part.size, Image.Resampling.LANCZOS), box)
    return result


@torch.inference_mode()
def _in_tiles(
    picture: Image.Image, repair: PixelRepair, device: torch.device, *, inset: bool, shrunk: bool
) -> Image.Image:
    if isinstance(repair, AdjustableRepair):
        middle = window_at(picture, picture.width / 2, picture.height / 2, _TILE // 2)
        sample = _pixels(picture.crop(middle), device) if max(picture.size) > _TILE else None
        repair = repair.adjusted(inset=inset, shrunk=shrunk, sample=sample)
    result = Image.new("RGB", picture.size)
    for box in (box for row in tile_rows(picture, _TILE) for box in row):
        left, top = max(0, box.left - _MARGIN), max(0, box.top - _MARGIN)
        right, bottom = min(picture.width, box.right + _MARGIN), min(picture.height, box.bottom + _MARGIN)
        pixels = _pixels(picture.crop((left, top, right, bottom)), device)
        levels = (repair(pixels)[0] * 255).round().byte().permute(1, 2, 0).cpu().numpy()
        inside = levels[box.top - top : box.bottom - top, box.left - left : box.right - left]
        result.paste(Image.fromarray(inside), box)
    return result


def _pixels(picture: Image.Image, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(picture)).to(device).permute(2, 0, 1)[None] / 255


def _boxes(cells: Cells, size: tuple[int, int]) -> Iterator[Box]:
    across, down = size[0] / cells.shape[1], size[1] / cells.shape[0]
    for rows, columns in ndimage.find_objects(ndimage.label(cells)[0]):
        yield Box(
            math.floor(columns.start * across),
            math.floor(rows.start * down),
            min(size[0], math.ceil(columns.stop * across)),
            min(size[1], math.ceil(rows.stop * down)),
        )


def _mask(cells: Cells, size: tuple[int, int]) -> Image.Image:
    """Soft at the edge, which would otherwise show as a seam."""
    return Image.fromarray(cells.astype(np.uint8) * 255).resize(size, Image.Resampling.BILINEAR)


def _cells_of(region: Box | None, rows: int, columns: int, size: tuple[int, int]) -> Cells:
    cells = np.zeros((rows, columns), bool)
    if region:
        across, down = columns / size[0], rows / size[1]
        cells[
            round(region.top * down) : round(region.bottom * down),
            round(region.left * across) : round(region.right * across),
        ] = True
    return cells
