"""Scorers made from trained SAEs and the features selected in them. Both mappings are keyed by layer."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from pixelwall.detectors.count import CountConfig, CountScorer, SaeShape
from pixelwall.detectors.rows import RowsConfig, RowScorer
from pixelwall.sae.topk import TopKSae


def shapes_of(saes: Mapping[str, TopKSae]) -> dict[str, SaeShape]:
    return {name: SaeShape(width=sae.width, latents=sae.latents, k=sae.k) for name, sae in saes.items()}


def count_scorer(saes: Mapping[str, TopKSae], features: Mapping[str, Tensor]) -> CountScorer:
    """The paper's count, after top-k."""
    scorer = CountScorer(CountConfig(saes=shapes_of(saes)))
    for (name, sae), layer in zip(saes.items(), scorer.per_layer, strict=True):
        selected = torch.isin(torch.arange(sae.latents, device=features[name].device), features[name])
        encoder = sae.encoder.state_dict(prefix="encoder.")
        layer.load_state_dict({**encoder, "b_dec": sae.b_dec, "selected": selected})
    return scorer


def row_scorer(
    saes: Mapping[str, TopKSae],
    features: Mapping[str, Tensor],
    *,
    response: Literal["step", "ramp"] = "step",
    normalise: bool = False,
    kinds: tuple[str, ...] = ("perturbation",),
) -> RowScorer:
    """The selected encoder rows, each with a weight of one.

    With a step this is the paper's count read before top-k; a ramp is the start for refinement.
    Pass `normalise` if the SAEs were trained on standardised tokens.
    """
    widths = {name: sae.width for name, sae in saes.items()}
    rows = len(next(iter(features.values())))
    scorer = RowScorer(
        RowsConfig(widths=widths, rows=rows, response=response, normalise=normalise, kinds=kinds)
    )
    ones = {"weights.weight": torch.ones(len(kinds), rows), "weights.bias": torch.zeros(len(kinds))}
    for (name, sae), layer in zip(saes.items(), scorer.per_layer, strict=True):
        weight, bias = sae.affine_rows(features[name])
        layer.load_state_dict({"rows.weight": weight, "rows.bias": bias, **ones})
    return scorer
