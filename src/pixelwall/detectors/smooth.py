"""Scores with a useful gradient, so that a count can be tested against an attacker who knows it."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.core.errors import UsageError
from pixelwall.detectors.count import CountScorer
from pixelwall.detectors.part import Scorer
from pixelwall.detectors.pip import PipScorer
from pixelwall.detectors.rows import RowScorer

_SOFTNESS = 0.25
"""The sigmoid's width, as a share of the spread of the values that it is applied to."""


def smooth_score(scorer: Scorer, activations: Mapping[str, Tensor]) -> Tensor:
    """The true score. Where that counts steps, its gradient is that of a sigmoid on each."""
    if isinstance(scorer, PipScorer):
        raise UsageError("a PIP detector has no differentiable score")
    score = scorer.score(activations)
    counts = [
        (excess / (_SOFTNESS * excess.detach().std().clamp_min(1e-12))).sigmoid().sum(-1).mean(-1)
        for excess in _excesses(scorer, activations)
    ]
    if not counts:
        return score
    stand_in = torch.stack(counts).mean(0)
    return score.detach() + stand_in - stand_in.detach()


def _excesses(scorer: Scorer, activations: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """For each layer that counts, how far each counted latent is above the level at which it fires."""
    if isinstance(scorer, CountScorer):
        for name, layer in zip(scorer.layers, scorer.per_layer, strict=True):
            yield layer.excess(activations[name])  # type: ignore[operator]
    elif isinstance(scorer, RowScorer) and scorer.config.response == "step":
        for name, layer in zip(scorer.layers, scorer.per_layer, strict=True):
            tokens = activations[name].float()
            tokens = functional.layer_norm(tokens, tokens.shape[-1:]) if scorer.config.normalise else tokens
            yield layer.rows(tokens)  # type: ignore[operator]
