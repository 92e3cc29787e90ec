"""Whole-picture coverage: the screen sweeps every scale, and the backbone checks the most suspect windows."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL.Image import Image
from pydantic import ValidationError
from torch import Tensor
from torch.nn import functional

from pixelwall.core.engine import Measurement
from pixelwall.core.errors import DetectorError
from pixelwall.core.settings import describe_invalid
from pixelwall.core.verdict import Box
from pixelwall.detectors.adapter import Adapter
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.rows import RowScorer
from pixelwall.detectors.screen import Screen
from pixelwall.detectors.window_net import WindowNet, WindowSettings, span
from pixelwall.images.views import View, cut, pyramid, tile_rows, whole_view, window_at
from pixelwall.models.backbone import Backbone

_TILE = 512
"""The screen sweeps tiles this large, whose activations stay in a CPU's cache."""
_TILE_STEP = 64
"""Edge tiles are filled out to a multiple of this: each new shape costs a kernel compilation."""


class _Window(NamedTuple):
    view: View
    box: Box
    """What it shows, in pixels of the picture."""
    zoom: tuple[float, float]
    """Picture pixels a view pixel, across and down."""


class WindowViews:
    """The engine of a detector whose views are `windows`."""

    def __init__(self, net: WindowNet, device: torch.device) -> None:
        self.net, self.settings, self.device = net, net.settings, device
        self.batch = 8 if device.type == "cpu" else 256

    @classmethod
    def for_detector(cls, detector: Detector, device: torch.device, dtype: torch.dtype) -> Self:
        try:
            settings = WindowSettings.model_validate(detector.record.preprocessing)
        except ValidationError as error:
            raise DetectorError(
                f"the detector's preprocessing is corrupt: {describe_invalid(error)}"
            ) from error
        # Copies, so that the detector keeps its full precision when saved again.
        parts = {type(part): copy.deepcopy(part).to(device, dtype) for part in detector.parts}
        rows, screen = parts.get(RowScorer), parts.get(Screen)
        if not isinstance(rows, RowScorer) or not isinstance(screen, Screen):
            raise DetectorError("a window detector needs a `rows` part and a `screen` part")
        if rows.config.kinds != screen.config.kinds or {s.kind for s in settings.searches} - {
            *rows.config.kinds
        }:
            raise DetectorError("the detector's parts and searches name different kinds of attack")
        screen.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        model = detector.record.model
        backbone = Backbone(model.id, model.revision, rows.layers, settings.mean, settings.std)
        for part in detector.parts:
            if isinstance(part, Adapter):
                backbone.adapt(part())
        return cls(WindowNet(backbone.place(device, dtype), rows, screen, settings), device)

    def allowance(self, pixels: int) -> float:
        return self.settings.allowance * max(0.0, math.log2(pixels / self.settings.side**2))

    @torch.inference_mode()
    def measure(self, pictures: Sequence[Image]) -> list[Measurement]:
        windows = [self._windows(picture) for picture in pictures]
        found = self._measure_windows([window for group in windows for window in group])
        return [max((next(found) for _ in group), key=_nan_first) for group in windows]

    @torch.inference_mode()
    def search_scores(self, picture: Image) -> Tensor:
        """Each search's best score in the picture, from which its offset is tuned."""
        return self.net.pool(self._votes(self._windows(picture))).scores.amax(0).cpu()

    @torch.inference_mode()
    def heat(self, picture: Image) -> Tensor:
        """The screen's map at full size, and the joint votes wherever those are higher."""
        cell = self.net.screen.cell
        heat = self._smoothed(self._sweep(picture))[0]
        windows = self._windows(picture)
        for window, votes in zip(windows, self._smoothed(self._votes(windows)), strict=True):
            left, top, right, bottom = window.box
            part = heat[top // cell : math.ceil(bottom / cell), left // cell : math.ceil(right / cell)]
            size = [math.ceil(self.settings.side * zoom / cell) + 1 for zoom in reversed(window.zoom)]
            spread = functional.interpolate(votes[None, None], size, mode="bilinear")[0, 0]
            part.copy_(part.maximum(spread[: part.shape[0], : part.shape[1]]))
        return heat.cpu()

    def soft_score(self, pixels: Tensor) -> Tensor:
        """A differentiable stand-in for the score of pictures [batch, 3, height, width] in [0, 1].

        It is exact for a picture of one window. For a larger one it covers the whole view and a grid
        of windows at full size.
        """
        side = self.settings.side
        pixels = pixels.to(self.device, torch.float32)
        views = [pixels]
        if pixels.shape[-2:] != (side, side):
            views = [functional.interpolate(pixels, (side, side), mode="bicubic", antialias=True)]
            tops, lefts = ([*range(0, size - side, side), size - side] for size in pixels.shape[-2:])
            views += [pixels[..., y : y + side, x : x + side] for y in tops for x in lefts if min(x, y) >= 0]
        return torch.stack([self.net.pool(self.net(view)).scores.amax(1) for view in views]).amax(0)

    def _windows(self, picture: Image) -> list[_Window]:
        side = self.settings.side
        wanted = min(self.settings.max_windows, math.ceil(math.sqrt(picture.width * picture.height) / side))
        ranked = []
        for factor, level in pyramid(picture, side):
            for priority, x, y in self._peaks(self._sweep(level), wanted):
                ranked.append((priority, factor, level, window_at(level, x, y, side)))
        ranked.sort(key=lambda candidate: -candidate[0])
        whole = Box(0, 0, *picture.size)
        windows = [_Window(whole_view(picture, side), whole, (picture.width / side, picture.height / side))]
        for _, factor, level, box in ranked[:wanted]:
            shown = _clipped([edge * factor for edge in box], whole)
            windows.append(_Window(cut(level, box, side, side), shown, (factor, factor)))
        return windows

    def _sweep(self, picture: Image) -> Tensor:
        """The screen's votes [1, kinds, rows, columns] over a picture of any size."""

        def votes(box: Box) -> Tensor:
            sides = (box.right - box.left, box.bottom - box.top)
            tile = cut(picture, box, *(math.ceil(side / _TILE_STEP) * _TILE_STEP for side in sides))
            return self.net.screen_votes(self._pixels([tile]))

        grid = torch.cat([torch.cat([votes(box) for box in row], 3) for row in tile_rows(picture, _TILE)], 2)
        cell = self.net.screen.cell
        return grid[..., : math.ceil(picture.height / cell), : math.ceil(picture.width / cell)].cpu()

    def _peaks(self, votes: Tensor, count: int) -> Iterator[tuple[float, float, float]]:
        """Priority and centre (x, y) of the best regions, half a window or more apart."""
        cell = self.net.screen.cell
        priority = np.full(votes.shape[-2:], -np.inf, np.float32)
        for search in self.settings.searches:
            scores = self.net.region_scores(votes, search, cell)[0].numpy()
            top, left = (
                (whole - part + 1) // 2 for whole, part in zip(priority.shape, scores.shape, strict=True)
            )
            centres = priority[top : top + scores.shape[0], left : left + scores.shape[1]]
            np.maximum(centres, scores, out=centres)
        reach = self.settings.side // cell // 2
        for _ in range(count):
            row, column = divmod(int(priority.argmax()), priority.shape[1])
            if priority[row, column] == -np.inf:
                return
            yield float(priority[row, column]), column * cell, row * cell
            priority[
                max(0, row - reach) : row + reach + 1, max(0, column - reach) : column + reach + 1
            ] = -np.inf

    def _measure_windows(self, windows: Sequence[_Window]) -> Iterator[Measurement]:
        if not windows:
            return
        votes = self._votes(windows)
        grid = votes.shape[-1]
        cell = self.settings.side / grid
        pooled = self.net.pool(votes)
        best = pooled.scores.max(1)
        places = pooled.places.gather(1, best.indices[:, None])[:, 0]
        for window, score, index, place in zip(
            windows, best.values.tolist(), best.indices.tolist(), places.tolist(), strict=True
        ):
            search = self.settings.searches[index]
            cells = min(span(search, cell), grid)
            row, column = divmod(place, grid - cells + 1)
            (left, top, _, _), (across, down) = window.box, window.zoom
            xs = [left + edge * cell * across for edge in (column, column + cells)]
            ys = [top + edge * cell * down for edge in (row, row + cells)]
            region = _clipped([xs[0], ys[0], xs[1], ys[1]], window.box)
            yield Measurement(score=score, kind=search.kind, region=region)

    def _votes(self, windows: Sequence[_Window]) -> Tensor:
        views = [window.view for window in windows]
        batches = (views[start : start + self.batch] for start in range(0, len(views), self.batch))
        return torch.cat([self.net(self._pixels(batch)) for batch in batches]).cpu()

    def _smoothed(self, votes: Tensor) -> Tensor:
        """Votes averaged over neighbours, less each kind's smallest offset, for the highest kind."""
        offsets = [min(s.offset for s in self.settings.searches if s.kind == kind) for kind in self.net.kinds]
        smooth = functional.avg_pool2d(functional.pad(votes, (1, 1, 1, 1), mode="replicate"), 3, stride=1)
        return (smooth - torch.tensor(offsets).view(-1, 1, 1)).amax(1)

    def _pixels(self, views: Sequence[View]) -> Tensor:
        return torch.from_numpy(np.stack(views)).to(self.device).permute(0, 3, 1, 2) / 255


def _nan_first(measurement: Measurement) -> float:
    """Orders by score, with a failed computation on top so that it cannot be passed over."""
    return math.inf if math.isnan(measurement.score) else measurement.score


def _clipped(edges: Sequence[float], limit: Box) -> Box:
    return Box(*(min(round(edge), most) for edge, most in zip(edges, limit[2:] * 2, strict=True)))
