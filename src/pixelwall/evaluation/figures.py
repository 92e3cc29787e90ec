"""The report's plots, as SVG, and its example pictures."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from io import BytesIO
from itertools import cycle
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, figure, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from PIL import Image

from pixelwall.evaluation.findings import Example, Figure
from pixelwall.evaluation.samples import Sample

_ACROSS = 4
_CLEAN = "#8a94a0"
_COLOURS = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
"""The usual ten, then their light shades."""
_MAGNIFICATION = 8
_NOT_IN_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class Scores(NamedTuple):
    """One detector on one test set."""

    clean: Sequence[float]
    attacked: Mapping[str, Sequence[float]]
    threshold: float


def style() -> AbstractContextManager[None]:
    return rc_context(
        {
            "text.parse_math": False,  # Names are the user's text.
            "svg.fonttype": "none",
            "svg.hashsalt": "pixelwall",
            "font.size": 8,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )


def panel_grid(canvas: figure.Figure, titles: Sequence[str], height: float = 2.4) -> Iterator[Axes]:
    across, down = min(len(titles), _ACROSS), math.ceil(len(titles) / _ACROSS)
    canvas.set_size_inches(max(3.0 * across, 4.5), height * down + 0.5)
    for place, title in enumerate(titles, 1):
        yield canvas.add_subplot(down, across, place, title=fill(title, 36))


def finished(title: str, canvas: figure.Figure) -> Figure:
    named: dict[str, Artist] = {}
    for axes in canvas.axes:
        handles, labels = axes.get_legend_handles_labels()
        named.update(zip(labels, handles, strict=True))
    if named:
        layout: dict[str, Any] = {"loc": "outside lower center", "ncols": 2 * min(len(canvas.axes), 3)}
        canvas.legend(named.values(), named.keys(), frameon=False, **layout)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        canvas.savefig(file := BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return Figure(title, _NOT_IN_XML.sub(b"?", file.getvalue()))


def _colours(panels: Mapping[str, Scores]) -> dict[str, str]:
    names = dict.fromkeys(name for scores in panels.values() for name in scores.attacked)
    return dict(zip(names, cycle(_COLOURS)))


def roc_curves(title: str, panels: Mapping[str, Scores]) -> Figure:
    from sklearn.metrics import roc_curve

    with style():
        canvas, colours = figure.Figure(layout="constrained"), _colours(panels)
        for axes, scores in zip(panel_grid(canvas, list(panels)), panels.values(), strict=True):
            for name, attacked in scores.attacked.items():
                truth = [0] * len(scores.clean) + [1] * len(attacked)
                alarms, recall, _ = roc_curve(truth, [*scores.clean, *attacked])
                axes.plot(alarms, recall, color=colours[name], label=name, linewidth=1.2)
                used = (np.mean(np.greater(each, scores.threshold)) for each in (scores.clean, attacked))
                axes.plot(*used, "o", color=colours[name], markersize=4)
            axes.plot([0, 1], [0, 1], ":", color=_CLEAN, linewidth=0.8)
            axes.set(xlabel="false alarms", ylabel="attacks flagged")
        return finished(f"{title}. A dot marks the threshold.", canvas)


def histograms(title: str, panels: Mapping[str, Scores]) -> Figure:
    with style():
        canvas, colours = figure.Figure(layout="constrained"), _colours(panels)
        for axes, scores in zip(panel_grid(canvas, list(panels)), panels.values(), strict=True):
            bins = np.histogram_bin_edges(np.concatenate([scores.clean, *scores.attacked.values()]), 30)
            axes.stairs(
                np.histogram(scores.clean, bins)[0], bins, fill=True, color=_CLEAN, alpha=0.6, label="clean"
            )
            for name, attacked in scores.attacked.items():
                axes.stairs(np.histogram(attacked, bins)[0], bins, color=colours[name], label=name)
            axes.axvline(scores.threshold, color="black", linestyle="--", linewidth=0.8)
            axes.set(xlabel="score", ylabel="images")
        return finished(f"{title}. The dashed line is the threshold.", canvas)


def feature_overlap(title: str, panels: Mapping[str, Mapping[str, Sequence[int]]]) -> Figure:
    """For each SAE, the share of selected latents that each two fits have in common."""
    with style():
        canvas = figure.Figure(layout="constrained")
        for axes, fits in zip(panel_grid(canvas, list(panels), 3.4), panels.values(), strict=True):
            sets = [set(indices) for indices in fits.values()]
            shared = np.array([[100 * len(a & b) / min(len(a), len(b)) for b in sets] for a in sets])
            axes.imshow(shared, vmin=0, vmax=100, cmap="Blues", interpolation="none")
            for (row, column), share in np.ndenumerate(shared):
                colour = "white" if share > 60 else "black"
                axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour, fontsize=7)
            axes.set_xticks(range(len(fits)), list(fits), rotation=60, ha="right")
            axes.set_yticks(range(len(fits)), list(fits))
        canvas.set_figwidth(canvas.get_figwidth() * 1.35)
        return finished(title, canvas)


def example_of(title: str, sample: Sample, notes: dict[str, str]) -> Example:
    attacked = sample.read()
    if sample.twin is None:
        return Example(title, {"attacked": attacked}, notes)
    pictures = {"clean": sample.twin.read(), "attacked": attacked}
    if attacked.size == pictures["clean"].size:
        change = np.asarray(attacked, np.int16) - np.asarray(pictures["clean"])
        shown = (128 + _MAGNIFICATION * change).clip(0, 255).astype(np.uint8)
        pictures[f"change, {_MAGNIFICATION} times"] = Image.fromarray(shown)
    return Example(title, pictures, notes)
