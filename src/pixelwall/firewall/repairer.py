"""The repair action: repair where the heat map points, scan again, and block what is still flagged."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

import torch
from PIL.Image import Image

from pixelwall.core.errors import UsageError
from pixelwall.core.verdict import Verdict
from pixelwall.firewall.standalone import Firewall
from pixelwall.images.limits import DEFAULT_LIMITS, Limits
from pixelwall.images.load import ImageSource
from pixelwall.images.readings import read_all
from pixelwall.models.runtime import pick_device
from pixelwall.repair import regions
from pixelwall.repair.base import PixelRepair
from pixelwall.repair.methods import load_repair

_MODEL_SIDE = 224
"""Few models see less than this, so no repair works on a smaller copy."""


@dataclass(frozen=True, kw_only=True)
class Repaired:
    outcome: Literal["passed", "purified", "repaired", "blocked"]
    picture: Image | None
    """What the model may be given: the first frame as upright RGB. None if blocked."""
    before: Verdict
    after: Verdict
    """The last scan. It is `before` for an image that passed as it was."""


class Repairer:
    """Repairs what a firewall flags. Safe to share between threads.

    >>> Repairer(Firewall.load()).repair("photo.jpg").picture  # doctest: +SKIP
    """

    def __init__(
        self,
        firewall: Firewall,
        method: str | PixelRepair | None = None,
        *,
        purify: bool = False,
        device: str | torch.device | None = None,
    ) -> None:
        """With `purify`, images that are not flagged are repaired too. Without it they are never altered."""
        self.firewall, self.purify, self.device = firewall, purify, pick_device(device)
        if method is None or isinstance(method, str):
            method = load_repair(method, firewall.detector, self.device)
        if not callable(method):
            raise UsageError(f"`method` must be a string or a PixelRepair, not a {type(method).__name__}")
        self.method = method

    def repair(self, image: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> Repaired:
        """Scans an image and repairs it if need be. Raises `ImageError` if it cannot be read in full."""
        with closing(read_all(image, limits=limits)) as readings:
            first = next(readings)
            only = next(readings, None) is None and first.file_pixels == math.prod(first.picture.size)
        own = self.firewall.scan(first.picture, limits=limits)
        # The file's verdict may be about another frame or reading, which the picture has left behind.
        verdict = own if only else self.firewall.scan(image, limits=limits)
        result = self.mend(first.picture, own, limits=limits)
        if verdict.allowed:
            return result
        return replace(result, before=verdict, outcome="blocked" if result.picture is None else "repaired")

    def mend(self, picture: Image, verdict: Verdict, *, limits: Limits = DEFAULT_LIMITS) -> Repaired:
        """As `repair`, for a picture from `load_image` and the verdict on that very picture."""
        if verdict.allowed and not self.purify:
            return Repaired(outcome="passed", picture=picture, before=verdict, after=verdict)
        latest = verdict
        if verdict.verdict != "error":
            factors = shrink_factors(picture.size)
            # A picture hidden for a careless resize is lost only in a careful one to the same size.
            for shrink in factors[-1:] if verdict.kind == "scaling" else factors:
                picture = self._attempt(picture, latest, shrink)
                if (latest := self.firewall.scan(picture, limits=limits)).allowed:
                    outcome: Literal["purified", "repaired"] = "purified" if verdict.allowed else "repaired"
                    return Repaired(outcome=outcome, picture=picture, before=verdict, after=latest)
        return Repaired(outcome="blocked", picture=None, before=verdict, after=latest)

    def _attempt(self, picture: Image, verdict: Verdict, shrink: float) -> Image:
        cells = None
        whole = verdict.region == (0, 0, *picture.size)
        if verdict.threshold is not None and verdict.kind not in (None, "scaling") and not whole:
            heat = self.firewall.engine.heat(picture)
            hot = regions.hot_cells(heat, verdict.threshold, verdict.region, picture.size)
            if verdict.kind in ("patch", "noise") and verdict.region:
                patch = regions.blot(hot, verdict.region, picture.size)
                if patch is not None:
                    return regions.erased(picture, patch)
            cells = None if self.purify else regions.around(hot, picture.size)
        return regions.repaired(picture, self.method, self.device, cells, shrink)


def shrink_factors(size: tuple[int, int]) -> list[float]:
    """The scale of each attempt: full size, then smaller, down to about what a model sees."""
    most = max(1.0, math.sqrt(size[0] * size[1]) / _MODEL_SIDE)
    return [1.0, most] if most < 3 else [1.0, 2.0, most]
