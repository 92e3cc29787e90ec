"""Heat maps drawn over their pictures."""

import numpy as np
from PIL import Image, ImageDraw

from pixelwall.core.verdict import Box

_LONGEST_SIDE = 2048
_LEVELS = [0, 0.5, 1]
_COLOURS = np.array([[255, 235, 60, 0], [255, 170, 0, 120], [230, 0, 30, 185]])  # RGBA at each level


def overlay(
    picture: Image.Image, heat: np.ndarray, threshold: float, region: Box | None = None
) -> Image.Image:
    """The picture in grey, coloured where `heat` [rows, columns] is high, with the region boxed.

    Colour starts at the threshold and not at the map's own minimum, so a clean picture stays grey.
    """
    scale = min(1, _LONGEST_SIDE / max(picture.size))
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    canvas = picture.resize(size, Image.Resampling.BOX).convert("L").convert("RGB")
    # A region is flagged by its mean, and its smoothed cells may each stay under the threshold.
    peak = float(heat.max())
    floor = threshold if region is None else min(threshold, (peak + float(np.median(heat))) / 2)
    if peak > floor:
        excess = Image.fromarray(((heat - floor) / (peak - floor)).astype(np.float32))
        level = np.asarray(excess.resize(size, Image.Resampling.BILINEAR))
        channels = [np.interp(level, _LEVELS, channel).astype(np.uint8) for channel in _COLOURS.T]
        colour = Image.fromarray(np.dstack(channels))
        canvas.paste(colour, mask=colour)
    if region is not None:
        left, top, right, bottom = (round(edge * scale) for edge in region)
        box = (left, top, max(left, right - 1), max(top, bottom - 1))
        ImageDraw.Draw(canvas).rectangle(box, outline=(0, 200, 255), width=max(2, max(size) // 400))
    return canvas
