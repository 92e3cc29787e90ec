"""Whole-picture coverage: the screen sweeps every scale, and the backbone checks the most suspect windows."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from PIL.Image import Image
from pydantic import ValidationError
from torch import Tensor
from torch.nn import functional

from pixelwall.core.engine import Measurement
from pixelwall.core.errors import DetectorError
from pixelwall.core.settings import describe_invalid
from pixelwall.core.verdict import Box
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.referee import Referee
from pixelwall.detectors.rows import RowScorer
from pixelwall.detectors.screen import Int8Screen, Screen
from pixelwall.detectors.window_net import Opinions, WindowNet, span
from pixelwall.detectors.window_settings import WindowSettings
from pixelwall.firewall.backbone_cache import Tokens, load_backbone, load_encoder
from pixelwall.firewall.probe import probe_picture
from pixelwall.firewall.sweep import blurred, outliers, peaks, sweep, to_levels
from pixelwall.images.views import View, cut, pyramid, whole_view, window_at
from pixelwall.models.graphs import Graphed

_LARGE = 1300
"""From this short side up, a picture is wide enough for each spot to have surroundings to compare with."""
_INT8_TOLERANCE = 1.0
"""Of the mean gap between two precisions' votes on a token: several times what rounding causes."""


class _Place(NamedTuple):
    box: Box
    """What a window shows, in pixels of the picture."""
    zoom: tuple[float, float]
    """Picture pixels a window pixel, across and down."""


class _Window(NamedTuple):
    view: View
    place: _Place


class _Clearing(NamedTuple):
    below: float
    grid: int
    """The backbone's tokens a side, to which a cleared window's votes are resampled."""


class WindowViews:
    """The engine of a detector whose views are `windows`."""

    def __init__(
        self, net: WindowNet, device: torch.device, int8: Callable[[], Tokens] | None = None
    ) -> None:
        self.net, self.settings, self.device = net, net.settings, device
        self._differentiable, self._int8 = net, int8
        self._clearing: _Clearing | None = None
        self.batch = 8 if device.type == "cpu" else 256
        self._first_look: Callable[[Tensor], Tensor] = net
        if device.type == "cuda":
            self._first_look = Graphed(
                net, torch.zeros(3, self.settings.side, self.settings.side, device=device)
            )

    @classmethod
    def for_detector(cls, detector: Detector, device: torch.device, dtype: torch.dtype) -> Self:
        try:
            settings = WindowSettings.model_validate(detector.record.preprocessing)
        except ValidationError as error:
            raise DetectorError(
                f"the detector's preprocessing is corrupt: {describe_invalid(error)}"
            ) from error
        # Copies, so that the detector keeps its full precision when saved again.
        parts = {type(part): copy.deepcopy(part) for part in detector.parts}
        rows, screen, referee = parts.get(RowScorer), parts.get(Screen), parts.get(Referee)
        if not isinstance(rows, RowScorer) or not isinstance(screen, Screen):
            raise DetectorError("a window detector needs a `rows` part and a `screen` part")
        referee = referee.to(device, torch.float32) if isinstance(referee, Referee) else None
        searched = {search.kind for search in settings.searches}
        if (
            rows.config.kinds != screen.config.kinds
            or searched - {*rows.config.kinds}
            or {appeal.kind for appeal in settings.refereed + settings.disturbed} - searched
            or tuple(appeal.kind for appeal in settings.refereed) != (referee.config.kinds if referee else ())
        ):
            raise DetectorError("the detector's parts and searches name different kinds of attack")
        screen.to(device, dtype).to(memory_format=torch.channels_last)
        exact, int8 = load_backbone(detector, settings, device, dtype)
        encoder = load_encoder(detector, settings, device, dtype) if settings.disturbed else None
        net = WindowNet(exact, rows.to(device, dtype), screen, settings, Opinions(referee, encoder))
        return cls(net, device, int8)

    @torch.inference_mode()
    def quickened(self, threshold: float) -> Self:
        """This engine with a CPU's short cuts: 8-bit integers, and letting the screen clear windows."""
        net, quick = self.net, copy.copy(self)
        if self.device.type != "cpu":
            return self
        pixels = to_levels([whole_view(probe_picture(), self.settings.side)], self.device) / 255
        votes = net(pixels)
        if self._int8 and isinstance(net.screen, Screen):
            rounded = WindowNet(self._int8(), net.rows, Int8Screen(net.screen), net.settings, net.opinions)
            gaps = (
                rounded(pixels) - votes,
                rounded.screen_votes(255 * pixels) - net.screen_votes(255 * pixels),
            )
            if all(gap.abs().mean() < _INT8_TOLERANCE for gap in gaps):
                quick.net = quick._first_look = rounded
        # A threshold below the range of doubt asks for finer scores than the screen can stand in for.
        if self.settings.clear_below is not None and threshold > self.settings.doubt[0]:
            quick._clearing = _Clearing(self.settings.clear_below, votes.shape[-1])
        return quick

    def thorough(self) -> Self:
        """This engine with the backbone reading every window."""
        engine = copy.copy(self)
        engine._clearing = None
        return engine

    def without_appeals(self) -> Self:
        engine = copy.copy(self)
        engine.net, engine._differentiable = (
            self.net.without_appeals(),
            self._differentiable.without_appeals(),
        )
        return engine

    def allowance(self, pixels: int) -> float:
        return self.settings.allowance * max(0.0, math.log2(pixels / self.settings.side**2))

    @torch.inference_mode()
    def measure(self, pictures: Sequence[Image]) -> list[Measurement]:
        windows = [self._windows(picture) for picture in pictures]
        flat = [window for group in windows for window in group]
        found = self._measurements([window.place for window in flat], self._votes(flat)) if flat else iter(())
        return [max((next(found) for _ in group), key=_nan_first) for group in windows]

    @torch.inference_mode()
    def measure_pixels(self, pixels: Tensor, offset: float = 0) -> list[Measurement]:
        """As `measure`, for pictures [batch, 3, side, side] in [0, 1], which need not leave their device.

        `offset` is taken off each score.
        """
        side = self.settings.side
        votes = self._votes_on((pixels.to(self.device, torch.float32) * 255).round_() / 255, offset)
        whole = _Place(Box(0, 0, side, side), (1, 1))
        return list(self._measurements([whole] * len(votes), votes - offset))

    @torch.inference_mode()
    def search_scores(self, picture: Image) -> Tensor:
        """Each search's best score in the picture, from which its offset is tuned."""
        return self.net.pool(self._votes(self._windows(picture))).scores.amax(0).cpu()

    @torch.inference_mode()
    def heat(self, picture: Image) -> Tensor:
        """The screen's map at full size, and the backbone's votes wherever those are higher."""
        cell = self.net.screen.cell
        heat = self._smoothed(sweep(self.net, picture, self.device))[0]
        windows = self._windows(picture)
        for (_, place), votes in zip(windows, self._smoothed(self._votes(windows)), strict=True):
            left, top, right, bottom = place.box
            part = heat[top // cell : math.ceil(bottom / cell), left // cell : math.ceil(right / cell)]
            size = [math.ceil(self.settings.side * zoom / cell) + 1 for zoom in reversed(place.zoom)]
            spread = functional.interpolate(votes[None, None], size, mode="bilinear")[0, 0]
            part.copy_(part.maximum(spread[: part.shape[0], : part.shape[1]]))
        return heat.cpu()

    def soft_score(self, pixels: Tensor) -> Tensor:
        """A differentiable stand-in for the score of pictures [batch, 3, height, width] in [0, 1].

        For a picture of one window it is the score without short cuts. For a larger one it covers the
        whole view and a grid of windows at full size.
        """
        side = self.settings.side
        pixels = pixels.to(self.device, torch.float32)
        views = [pixels]
        if pixels.shape[-2:] != (side, side):
            views = [functional.interpolate(pixels, (side, side), mode="bicubic", antialias=True)]
            tops, lefts = ([*range(0, size - side, side), size - side] for size in pixels.shape[-2:])
            views += [pixels[..., y : y + side, x : x + side] for y in tops for x in lefts if min(x, y) >= 0]
        net = self._differentiable
        votes = (net.reconsidered(view, net(view)) for view in views)
        return torch.stack([net.pool(each).scores.amax(1) for each in votes]).amax(0)

    def _windows(self, picture: Image) -> list[_Window]:
        side = self.settings.side
        wanted = min(self.settings.max_windows, math.ceil(math.sqrt(picture.width * picture.height) / side))
        find = outliers if min(picture.size) >= _LARGE else peaks
        ranked = []
        for factor, level in pyramid(picture, side):
            for priority, x, y in find(self.net, sweep(self.net, level, self.device), wanted):
                ranked.append((priority, factor, level, window_at(level, x, y, side)))
        ranked.sort(key=lambda candidate: -candidate[0])
        whole = Box(0, 0, *picture.size)
        windows = [
            _Window(whole_view(picture, side), _Place(whole, (picture.width / side, picture.height / side)))
        ]
        for _, factor, level, box in ranked[:wanted]:
            shown = _clipped([edge * factor for edge in box], whole)
            windows.append(_Window(cut(level, box, side, side), _Place(shown, (factor, factor))))
        return windows

    def _measurements(self, places: Sequence[_Place], votes: Tensor) -> Iterator[Measurement]:
        grid = votes.shape[-1]
        cell = self.settings.side / grid
        pooled = self.net.pool(votes)
        best = pooled.scores.max(1)
        positions = pooled.positions.gather(1, best.indices[:, None])[:, 0]
        for (box, (across, down)), score, index, position in zip(
            places, best.values.tolist(), best.indices.tolist(), positions.tolist(), strict=True
        ):
            search = self.settings.searches[index]
            cells = min(span(search, cell), grid)
            row, column = divmod(position, grid - cells + 1)
            left, right = _unmirrored(column * cell * across, cells * cell * across, box.left, box.right)
            top, bottom = _unmirrored(row * cell * down, cells * cell * down, box.top, box.bottom)
            yield Measurement(score=score, kind=search.kind, region=Box(left, top, right, bottom))

    def _votes(self, windows: Sequence[_Window]) -> Tensor:
        views = [window.view for window in windows]
        batches = (views[start : start + self.batch] for start in range(0, len(views), self.batch))
        return torch.cat([self._votes_on(to_levels(batch, self.device) / 255) for batch in batches])

    def _votes_on(self, pixels: Tensor, offset: float = 0) -> Tensor:
        net = self.net
        if self._clearing is None:
            return net.reconsidered(pixels, self._first_look(pixels).cpu(), offset)
        votes = net.screen_votes(255 * pixels)
        unsure = ~(net.pool(votes).scores.amax(1) < self._clearing.below)  # A NaN is not cleared.
        votes = functional.interpolate(votes, self._clearing.grid, mode="bilinear")
        if unsure.any():
            votes[unsure] = net.reconsidered(pixels[unsure], net(pixels[unsure]), offset)
        return votes

    def _smoothed(self, votes: Tensor) -> Tensor:
        return blurred(self.net.evidence(votes), 3)


def _nan_first(measurement: Measurement) -> float:
    """Orders by score, with a failed computation on top so that it cannot be passed over."""
    return math.inf if math.isnan(measurement.score) else measurement.score


def _unmirrored(start: float, length: float, low: int, high: int) -> tuple[int, int]:
    """Where a stretch of a window lies in the picture. Past `high`, the window shows mirror images."""
    shown = high - low
    length = min(length, shown)
    centre = shown - abs((start + length / 2) % (2 * shown) - shown)
    start = low + min(max(centre - length / 2, 0), shown - length)
    return math.floor(start + 1e-6), math.ceil(start + length - 1e-6)


def _clipped(edges: Sequence[float], limit: Box) -> Box:
    return Box(*(min(round(edge), most) for edge, most in zip(edges, limit[2:] * 2, strict=True)))
