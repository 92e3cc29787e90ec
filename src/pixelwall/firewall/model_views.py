"""Scores pictures as the user's own model sees them, through that model's preprocessing."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from pixelwall.core.engine import Measurement
from pixelwall.core.errors import DetectorError
from pixelwall.detectors.count import LayerCount
from pixelwall.detectors.part import Scorer
from pixelwall.detectors.record import ModelRecord
from pixelwall.detectors.smooth import smooth_score
from pixelwall.models.adapter import Adapter
from pixelwall.models.families import Views
from pixelwall.models.loading import load_model
from pixelwall.models.preprocessing import squeezed
from pixelwall.models.token_maps import TokenMap, token_maps
from pixelwall.sae.topk import TopKSae

_HEAT_SIDE = 64
_GPU_BATCH = 8


class ViewScorer:
    """A detector's scorers, placed beside a model. A view gets the highest of their scores."""

    def __init__(self, scorers: Sequence[Scorer], device: torch.device, dtype: torch.dtype) -> None:
        if not scorers:
            raise DetectorError("the detector has no scorer")
        self.device = device
        self.scorers = [copy.deepcopy(scorer).to(device).requires_grad_(False) for scorer in scorers]
        self.layers = tuple(dict.fromkeys(layer for scorer in scorers for layer in scorer.layers))
        if dtype == torch.bfloat16:
            # Only a whole SAE encoder costs enough to be worth the model's lower precision.
            for module in (module for scorer in self.scorers for module in scorer.modules()):
                if isinstance(module, LayerCount | TopKSae):
                    module.encoder.to(dtype)

    @torch.no_grad()
    def __call__(self, found: Mapping[str, Views]) -> Tensor:
        """One score a view."""
        stacked = {
            layer: views.to(self.device) for layer, views in found.items() if isinstance(views, Tensor)
        }
        if len(stacked) < len(found):
            singly = zip(*found.values(), strict=True)
            return torch.cat([self({k: v[None] for k, v in zip(found, one, strict=True)}) for one in singly])
        with torch.autocast(self.device.type, enabled=False):
            return torch.stack([scorer.score(stacked).float() for scorer in self.scorers]).amax(0)


class ModelViews:
    """The engine of a detector made by `fit`. A picture gets the highest score among its views."""

    def __init__(
        self,
        model: ModelRecord | Adapter,
        preprocessing: Mapping[str, Any],
        scorers: Sequence[Scorer],
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(model, ModelRecord):
            family = load_model(model.id, revision=model.revision, device=device, dtype=dtype).family
            model = Adapter(family, dict(preprocessing), model.id, model.revision)
        self.adapter = model
        self.scorer = ViewScorer(scorers, device, model.dtype)

    @classmethod
    def on(cls, adapter: Adapter, scorers: Sequence[Scorer]) -> Self:
        """For a model that is already loaded."""
        return cls(adapter, adapter.preprocessing, scorers, adapter.device)

    @torch.no_grad()
    def measure(self, pictures: Sequence[Image]) -> list[Measurement]:
        # On a CPU a batch only adds memory, and one picture may already be many views.
        size = 1 if self.adapter.device.type == "cpu" else _GPU_BATCH
        scores = [
            self.scorer(found).max()
            for start in range(0, len(pictures), size)
            for found in self.adapter.activations(
                [*map(squeezed, pictures[start : start + size])], self.scorer.layers
            )
        ]
        return [Measurement(score=float(score)) for score in scores]

    @torch.no_grad()
    def heat(self, picture: Image) -> Tensor:
        """Each token's score. What the model crops away gets the lowest."""
        views = token_maps(self.adapter, squeezed(picture), self.scorer.layers)
        if views is None:
            return torch.tensor([[self.measure([picture])[0].score]])
        heat = torch.full((_HEAT_SIDE, _HEAT_SIDE), -math.inf)
        for view in views:
            left, top, right, bottom = (round(edge * _HEAT_SIDE) for edge in view.box)
            if (region := heat[top:bottom, left:right]).numel():
                local = functional.adaptive_avg_pool2d(self._token_scores(view)[None], region.shape)[0]  # type: ignore[arg-type]
                region.copy_(region.maximum(local.cpu()))
        seen = heat.isfinite()
        return heat.where(seen, heat[seen].min() if seen.any() else self.measure([picture])[0].score)

    def allowance(self, pixels: int) -> float:
        """None: the model's preprocessing bounds the number of views, and calibration has seen them."""
        return 0.0

    def soft_score(self, pixels: Tensor) -> Tensor:
        """Scores of pixels [batch, 3, height, width], with a gradient."""
        scores = [
            torch.stack([smooth_score(scorer, found) for scorer in self.scorer.scorers]).max()
            for found in self.adapter.activations(pixels, self.scorer.layers)
        ]
        return torch.stack(scores)

    def _token_scores(self, view: TokenMap) -> Tensor:
        """Scores [rows, columns] on the finest layer's grid, each cell taken as a view of one token."""
        shape = max(grid.shape[:2] for grid in view.grids.values())
        cells = {
            layer: functional.interpolate(grid.permute(2, 0, 1)[None], shape).flatten(2).permute(2, 0, 1)
            for layer, grid in view.grids.items()
        }
        return self.scorer(cells).view(shape)
