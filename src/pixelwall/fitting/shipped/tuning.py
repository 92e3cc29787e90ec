"""Sets a window detector's search offsets and size allowance from clean pictures."""

import math
from collections.abc import Iterable

import numpy as np
from PIL.Image import Image

from pixelwall.detectors.window_net import WindowSettings
from pixelwall.firewall.windows import WindowViews

_WHOLE_TAIL, _OTHER_TAIL = 0.99, 0.997
"""Offsets line these quantiles up, which leaves most of the false alarms to the whole-window search."""
_LEAST_OFFSET = -2.0
"""A search that no tuning picture excites may still be excited by a kind of picture that they lack."""


def tuned(engine: WindowViews, pictures: Iterable[Image]) -> WindowSettings:
    settings = engine.settings
    measured = [
        (engine.search_scores(picture).numpy(), picture.width * picture.height) for picture in pictures
    ]
    scores = np.stack([row for row, _ in measured]) + [search.offset for search in settings.searches]
    doublings = np.array([max(0.0, math.log2(pixels / settings.side**2)) for _, pixels in measured])
    offsets = (np.quantile(scores, _OTHER_TAIL, axis=0) - np.quantile(scores[:, 0], _WHOLE_TAIL)).clip(
        _LEAST_OFFSET
    )
    offsets[0] = 0
    allowance = max(0.0, np.polyfit(doublings, (scores - offsets).max(1), 1)[0])
    searches = [
        s.model_copy(update={"offset": round(float(o), 2)})
        for s, o in zip(settings.searches, offsets, strict=True)
    ]
    return settings.model_copy(update={"searches": tuple(searches), "allowance": round(float(allowance), 3)})
