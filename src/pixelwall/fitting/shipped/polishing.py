"""The second stage of training, which spends its gradients on the windows that are still hard."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from pixelwall.detectors.adapter import Adapter
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.part import Part
from pixelwall.detectors.rows import LayerRows, RowScorer
from pixelwall.detectors.screen import Screen
from pixelwall.detectors.window_net import token_grid
from pixelwall.fitting.shipped.descent import AdaptedBackbone, chunks, descend, in_fast_dtype, window_losses
from pixelwall.fitting.shipped.examples import Batch
from pixelwall.fitting.shipped.recipe import Recipe
from pixelwall.models.backbone import Backbone

_FLOOR = 0.15
"""Added to each loss when drawing, so that easy windows still have their turn."""
_SHARES = (0.5, 0.4)
"""Of a batch kept by the screen's loss, and of those by the backbone's."""


class Polishing:
    """Draws windows in proportion to their loss, and weighs them so that the mean stays unbiased."""

    def __init__(self, recipe: Recipe, candidate: Detector, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        parts = {type(part): part.to(device) for part in candidate.parts}
        self.screen, self.adapter = cast(Screen, parts[Screen]), cast(Adapter, parts[Adapter])
        self.rows = cast(RowScorer, parts[RowScorer])
        model, windows = recipe.backbone, recipe.windows
        self.backbone = AdaptedBackbone(
            Backbone(model.id, model.revision, self.rows.layers, windows.mean, windows.std), device
        )

    def run(self, batches: Callable[[range], Iterable[Batch]], checkpoint: Path) -> list[Part]:
        torch.manual_seed(self.recipe.seed)
        pixels = next(iter(batches(range(1)))).pixels
        self.rows = _last_layer(self.rows, self.rows(self.backbone(self.adapter, pixels)))
        parts = [self.screen.to(memory_format=torch.channels_last), self.rows, self.adapter]
        rates = {
            part.requires_grad_(): rate for part, rate in zip(parts, self.recipe.polish_rates, strict=True)
        }
        descend(rates, self._losses, batches, self.recipe.polish_steps, self.device, checkpoint)
        return [self.rows, self.screen, self.adapter]

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        weights = batch.pixels.new_full([len(batch.pixels)], 1 / len(batch.pixels))
        losses = {}
        stages = {"screen": self._screen_losses, "backbone": self._backbone_losses}
        for (name, losses_of), share in zip(stages.items(), _SHARES, strict=True):
            with torch.no_grad():
                rows, boost = _drawn(losses_of(batch) + _FLOOR, share)
            batch, weights = Batch(batch.pixels[rows], batch.cover[rows]), weights[rows] * boost
            losses[name] = weights @ losses_of(batch)
        return losses

    def _screen_losses(self, batch: Batch) -> Tensor:
        with in_fast_dtype(self.device):
            logits = torch.cat([self.screen(255 * pixels) for pixels in chunks(batch.pixels)])
        return window_losses(logits, batch.cover)

    def _backbone_losses(self, batch: Batch) -> Tensor:
        tokens = self.backbone(self.adapter, batch.pixels)
        with in_fast_dtype(self.device):
            logits = token_grid(self.rows(tokens))
        return window_losses(logits, batch.cover)


def _drawn(sizes: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Priority sampling: a share of the rows, and one over the chance that each had."""
    priorities, rows = (sizes / torch.rand_like(sizes)).sort(descending=True)
    count = max(1, round(share * len(sizes)))
    return rows[:count], (priorities[count] / sizes[rows[:count]]).clamp_min(1)


def _last_layer(rows: RowScorer, votes: dict[str, Tensor]) -> RowScorer:
    """Once the backbone is adapted, earlier layers add little more than a constant to each vote."""
    *earlier, name = rows.layers
    scorer = RowScorer(rows.config.model_copy(update={"widths": {name: rows.config.widths[name]}}))
    layer = scorer.per_layer[0] = cast(LayerRows, rows.per_layer[-1])
    layer.weights.weight.div_(len(rows.layers))
    layer.weights.bias.add_(sum(votes[each].mean((0, 1)) for each in earlier)).div_(len(rows.layers))
    return scorer
