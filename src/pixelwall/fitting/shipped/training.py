"""Trains the screen and the candidate token scorers on the same stream of examples."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval, parametrize

from pixelwall.detectors.from_sae import count_scorer, row_scorer
from pixelwall.detectors.part import Part
from pixelwall.detectors.rows import LayerRows, RowScorer
from pixelwall.detectors.screen import Screen, ScreenConfig
from pixelwall.detectors.window_net import token_grid
from pixelwall.fitting.shipped.adapting import AdaptedBackbone
from pixelwall.fitting.shipped.descent import descend, in_fast_dtype, window_losses
from pixelwall.fitting.shipped.examples import KINDS, Batch, Examples
from pixelwall.fitting.shipped.recipe import Recipe
from pixelwall.models.backbone import Backbone
from pixelwall.models.runtime import fast_dtype
from pixelwall.sae.selection import FeatureSelector
from pixelwall.sae.topk import TopKSae
from pixelwall.sae.trainer import SaeTrainer

log = logging.getLogger(__name__)


class Training:
    def __init__(self, recipe: Recipe, examples: Examples, device: torch.device, workers: int) -> None:
        self.recipe, self.examples, self.device, self.workers = recipe, examples, device, workers
        self.backbone = _backbone(recipe, recipe.layers).place(device, fast_dtype(device))

    def run(self, checkpoint: Path) -> dict[str, list[Part]]:
        """The parts of each candidate detector, going on from the checkpoint if there is one."""
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        saes, features = self._select_features()
        refined = self._rescaled(row_scorer(saes, features, response="ramp", normalise=True, kinds=KINDS))
        widths = dict.fromkeys(recipe.deep_layers, self.backbone.width)
        rows = {
            "deep": RowScorer(refined.config.model_copy(update={"widths": widths})),
            "adapted": copy.deepcopy(refined),
            "sae-start": refined,
            "random-start": RowScorer(refined.config),
        }
        adapted = AdaptedBackbone(
            _backbone(recipe, recipe.layers + recipe.deep_layers),
            recipe.adapter_rank,
            next(self._batches(range(1))).pixels,
        )
        screen = _trainable(Screen(ScreenConfig(kinds=KINDS)))
        self._descend(rows, adapted, screen, checkpoint)
        best = {layer: indices[: recipe.counted] for layer, indices in features.items()}
        return {
            "shipped": [rows["adapted"], _folded(screen), adapted.finished(), rows["deep"]],
            "sae-start": [rows["sae-start"]],
            "random-start": [rows["random-start"]],
            "count": [count_scorer(saes, best)],
        }

    def _batches(self, indices: range) -> Iterator[Batch]:
        return self.examples.batches(indices, self.workers, self.device)

    def _standardised(self, pixels: Tensor) -> dict[str, Tensor]:
        return {
            name: functional.layer_norm(t.float(), t.shape[-1:]) for name, t in self.backbone(pixels).items()
        }

    def _select_features(self) -> tuple[dict[str, TopKSae], dict[str, Tensor]]:
        """SAEgis as published: SAEs on clean tokens, then Eq. 1 and 2 on attacked and clean windows."""
        recipe, pairs = self.recipe, self.examples.pairs
        width = self.backbone.width
        trainers = {layer: SaeTrainer(width, recipe.sae, self.device) for layer in recipe.layers}
        for batch in self._batches(range(-recipe.sae.steps, 0)):
            for layer, tokens in self._standardised(batch.pixels[pairs:]).items():
                tokens = tokens.flatten(0, 1)
                trainers[layer].step(tokens[torch.randperm(len(tokens), device=self.device)[:8192]])
        log.info("SAEs: %s", {layer: trainer.stats() for layer, trainer in trainers.items()})
        selectors = {layer: FeatureSelector(trainer.result()) for layer, trainer in trainers.items()}
        for batch in self._batches(range(math.ceil(recipe.sae.steps / 10))):
            for layer, tokens in self._standardised(batch.pixels[: 2 * pairs]).items():
                selectors[layer].add(tokens[:pairs], attacked=True)
                selectors[layer].add(tokens[pairs:], attacked=False)
        saes = {layer: selector.sae for layer, selector in selectors.items()}
        return saes, {layer: selector.top(recipe.rows) for layer, selector in selectors.items()}

    @torch.no_grad()
    def _rescaled(self, scorer: RowScorer) -> RowScorer:
        """Gives each row an output of unit spread, and all of them a weight of nearly nothing."""
        scorer.to(self.device)
        tokens = self._standardised(next(self._batches(range(1))).pixels)
        for name, layer in zip(scorer.layers, cast(list[LayerRows], scorer.per_layer), strict=True):
            spread = layer.rows(tokens[name]).flatten(0, 1).std(0).clamp_min(1e-6)
            layer.rows.weight.div_(spread[:, None])
            layer.rows.bias.div_(spread)
            layer.weights.weight.div_(scorer.config.rows)
        return scorer

    def _descend(
        self, rows: dict[str, RowScorer], adapted: AdaptedBackbone, screen: Screen, checkpoint: Path
    ) -> None:
        def losses(batch: Batch) -> dict[str, Tensor]:
            pixels = batch.pixels
            # The scorers that are only there for comparison make do with the fresh half.
            changed, frozen = adapted(pixels), self.backbone(pixels[: len(pixels) // 2])
            with in_fast_dtype(self.device):
                logits = {
                    name: token_grid(scorer(changed if name in ("deep", "adapted") else frozen))
                    for name, scorer in rows.items()
                }
                logits["screen"] = screen(255 * pixels)
            return {name: window_losses(each, batch.cover[: len(each)]) for name, each in logits.items()}

        recipe = self.recipe
        rates = dict.fromkeys(
            (screen.to(memory_format=torch.channels_last), *rows.values()), recipe.learning_rate
        )
        descend(
            rates | {adapted.adapter: recipe.adapter_rate},
            losses,
            self._batches,
            recipe.steps,
            self.device,
            checkpoint,
        )


def _backbone(recipe: Recipe, layers: Sequence[str]) -> Backbone:
    model, windows = recipe.backbone, recipe.windows
    return Backbone(model.id, model.revision, layers, windows.mean, windows.std)


class _FavourDetail(nn.Module):
    """Magnifies a kernel's response to detail. Brightness would otherwise swamp it early in training."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight - 0.9 * weight.mean((2, 3), keepdim=True)


def _trainable(screen: Screen) -> Screen:
    parametrize.register_parametrization(screen.convolutions[0], "weight", _FavourDetail())
    layers = zip(screen.convolutions, screen.config.channels, strict=True)
    screen.convolutions = nn.ModuleList(nn.Sequential(conv, nn.BatchNorm2d(width)) for conv, width in layers)
    return screen


def _folded(screen: Screen) -> Screen:
    """The plain screen that computes what the trainable one does."""
    layers = cast(list[tuple[nn.Conv2d, nn.BatchNorm2d]], screen.eval().convolutions)
    parametrize.remove_parametrizations(layers[0][0], "weight")
    screen.convolutions = nn.ModuleList(fuse_conv_bn_eval(*layer) for layer in layers)
    return screen
