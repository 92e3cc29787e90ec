"""Trains the screen and the candidate token scorers on the same stream of examples."""

import copy
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval, parametrize

from pixelwall.detectors.adapter import Adapter, AdapterConfig
from pixelwall.detectors.from_sae import count_scorer, row_scorer
from pixelwall.detectors.part import Part
from pixelwall.detectors.rows import LayerRows, RowScorer
from pixelwall.detectors.screen import Screen, ScreenConfig
from pixelwall.detectors.window_net import token_grid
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
    def __init__(
        self, recipe: Recipe, examples: Examples, backbone: Backbone, device: torch.device, workers: int
    ) -> None:
        self.recipe, self.examples, self.backbone = recipe, examples, backbone
        self.device, self.workers = device, workers
        self.adapted = _AdaptedBackbone(backbone, device)

    def run(self, checkpoint: Path) -> dict[str, list[Part]]:
        """The parts of each candidate detector, going on from the checkpoint if there is one."""
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        saes, features = self._select_features()
        refined = self._rescaled(row_scorer(saes, features, response="ramp", normalise=True, kinds=KINDS))
        rows = {
            "sae-start": refined,
            "random-start": RowScorer(refined.config),
            "adapted": copy.deepcopy(refined),
        }
        shapes = {name: weight.flatten(1).shape for name, weight in self.backbone.adaptable().items()}
        adapter = Adapter(AdapterConfig.model_validate({"shapes": shapes, "rank": recipe.adapter_rank}))
        screen = _trainable(Screen(ScreenConfig(kinds=KINDS)))
        self._descend(nn.ModuleDict(rows), adapter, screen, checkpoint)
        screen = _folded(screen)
        best = {layer: indices[: recipe.counted] for layer, indices in features.items()}
        candidates: dict[str, list[Part]] = {name: [scorer, screen] for name, scorer in rows.items()}
        candidates["adapted"].append(adapter)
        return candidates | {"count": [count_scorer(saes, best)]}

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
        for pixels, _ in self._batches(range(-recipe.sae.steps, 0)):
            for layer, tokens in self._standardised(pixels[pairs:]).items():
                tokens = tokens.flatten(0, 1)
                trainers[layer].step(tokens[torch.randperm(len(tokens), device=self.device)[:8192]])
        log.info("SAEs: %s", {layer: trainer.stats() for layer, trainer in trainers.items()})
        selectors = {layer: FeatureSelector(trainer.result()) for layer, trainer in trainers.items()}
        for pixels, _ in self._batches(range(math.ceil(recipe.sae.steps / 10))):
            for layer, tokens in self._standardised(pixels[: 2 * pairs]).items():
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

    def _descend(self, rows: nn.ModuleDict, adapter: Adapter, screen: Screen, checkpoint: Path) -> None:
        def losses(batch: Batch) -> dict[str, Tensor]:
            frozen, adapted = self.backbone(batch.pixels), self.adapted(adapter, batch.pixels)
            with in_fast_dtype(self.device):
                logits = {"screen": screen(255 * batch.pixels)}
                for name, scorer in rows.items():
                    logits[name] = token_grid(scorer(adapted if name == "adapted" else frozen))
            return {name: window_losses(values, batch.cover).mean() for name, values in logits.items()}

        recipe = self.recipe
        rates = dict.fromkeys(
            (screen.to(memory_format=torch.channels_last), *rows.values()), recipe.learning_rate
        )
        descend(
            rates | {adapter: recipe.adapter_rate},
            losses,
            self._batches,
            recipe.steps,
            self.device,
            checkpoint,
        )


class _AdaptedBackbone:
    """Runs a backbone with an adapter's changes, so that gradients reach the adapter."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        paths = {weight: path for path, weight in backbone.named_parameters()}
        self._paths = {name: paths[weight] for name, weight in backbone.adaptable().items()}
        # An adapter's changes are added in float32, here as at load.
        self._originals = {
            name: weight.to(device, copy=True) for name, weight in backbone.adaptable().items()
        }
        self._dtype = fast_dtype(device)
        self._backbone = backbone.place(device, self._dtype)
        if device.type == "cpu":  # There, fused attention's backward pass is the slower one.
            backbone.model.set_attn_implementation("eager")

    def __call__(self, adapter: Adapter, pixels: Tensor) -> dict[str, Tensor]:
        weights = {
            self._paths[name]: (self._originals[name] + change.view_as(self._originals[name])).to(self._dtype)
            for name, change in adapter().items()
        }
        return torch.func.functional_call(self._backbone, weights, pixels)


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
