"""Attention maps drawn over the picture: overall, and head by head."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

_HEADS_ACROSS = 6
_FULL_COLOUR = 0.95
"""The quantile of a map that gets the brightest colour. A few sink patches often take most attention."""


def heat_on(view: Image.Image, attention: Tensor, peak: float | None = None) -> Image.Image:
    """`attention` [rows, columns] over the picture that the model saw. Brighter is more."""
    level = (attention.float().cpu() / (peak or _peak(attention))).clamp(0, 1).numpy()
    smooth = np.asarray(Image.fromarray(level).resize(view.size, Image.Resampling.BILINEAR))
    colour = Image.fromarray(colormaps["inferno"](smooth, bytes=True)[..., :3])
    return Image.blend(view.convert("L").convert("RGB"), colour, 0.62)


def attention_figure(
    title: str, view: Image.Image, overall: Mapping[str, Tensor], heads_title: str, heads: Tensor
) -> Image.Image:
    """The picture and the `overall` maps by caption, on one scale, above `heads` [heads, rows, columns]."""
    across = min(len(heads), _HEADS_ACROSS)
    down = math.ceil(len(heads) / across)
    heights = [3.7, 0.4 + down * (0.25 + 10 / _HEADS_ACROSS)]
    figure = Figure(figsize=(10, 0.6 + sum(heights)), dpi=100, layout="constrained")
    figure.suptitle(title, parse_math=False)
    upper, lower = figure.subfigures(2, 1, height_ratios=heights)  # type: ignore[misc]
    lower.suptitle(heads_title, fontsize=10)
    peak = max(map(_peak, overall.values()))
    panels = {"What the model sees": view} | {
        name: heat_on(view, each, peak) for name, each in overall.items()
    }
    by_head = {f"head {index + 1}": heat_on(view, each) for index, each in enumerate(heads)}
    for part, grid, pictures in ((upper, (1, len(panels)), panels), (lower, (down, across), by_head)):
        for place, (caption, picture) in enumerate(pictures.items(), 1):
            axes = part.add_subplot(*grid, place)
            axes.imshow(picture)
            axes.set_title(caption, fontsize=9)
            axes.set_axis_off()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _peak(attention: Tensor) -> float:
    return max(float(attention.float().quantile(_FULL_COLOUR)), 1e-12)
