"""The refined detector: SAEgis's selected rows, trained further to tell attacked tokens from clean ones."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.errors import UsageError
from pixelwall.detectors.rows import RowsConfig, RowScorer
from pixelwall.fitting.evidence import Evidence
from pixelwall.fitting.options import FitOptions, token_pool, train_sae
from pixelwall.fitting.paired import paired_loss
from pixelwall.sae.selection import FeatureSelector
from pixelwall.sae.trainer import shuffled_batches

FEATURES = 64
"""Few enough to add under 1% to a small VLM's time to first token."""
_POOL_TOKENS = 256
_SAE_STEPS = 60
"""The rows are only a start, so their SAE needs less training."""
_STEPS = 400
_VIEWS = 16
"""Of each class, in a step."""
_SIDE = 8
"""A view is stood for by this many tokens, squared."""
_RATE = 1e-2
_DECAY = 0.05
_WHITENING_FLOOR = 0.01
"""Added to every variance, as a share of their mean, so that rounding noise is not blown up."""


def fit_refined(evidence: Evidence, layers: Sequence[str], options: FitOptions) -> RowScorer:
    if options.saes:
        raise UsageError(
            "the refined method trains its own SAEs, on standardised tokens; use --method saegis"
        )
    widths = {layer: evidence.clean[0][layer].shape[-1] for layer in layers}
    scorer = RowScorer(RowsConfig(widths=widths, rows=options.features or FEATURES, normalise=True))
    for layer, rows in zip(layers, scorer.per_layer, strict=True):
        clean, attacked = (
            _standardised(token_pool(images, layer, _POOL_TOKENS, options.seed, share=0.5).to(options.device))
            for images in (evidence.clean, evidence.attacked)
        )
        start = _selected_rows(clean, attacked, scorer.config.rows, options)
        rows.load_state_dict(_refine(start, clean, attacked, options.seed))
    _centre(scorer, evidence)
    return scorer


@torch.no_grad()
def _centre(scorer: RowScorer, evidence: Evidence) -> None:
    """Moves the score 0 to the middle of the gap between the classes, less the worst tenth of each.

    Clean scores bunch up under the training boundary and attacked ones spread far above it, so that boundary
    leaves no room for pictures that are busier than any seen.
    """
    clean, attacked = (
        torch.stack(
            [scorer.score({name: image[name].cpu() for name in scorer.layers}).max() for image in images]
        )
        for images in (evidence.clean, evidence.attacked)
    )
    for rows in scorer.per_layer:
        rows.get_parameter("weights.bias").sub_((clean.quantile(0.9) + attacked.quantile(0.1)) / 2)


def _standardised(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:])


def _selected_rows(clean: Tensor, attacked: Tensor, count: int, options: FitOptions) -> Tensor:
    """The encoder rows [count, width] of the features that Eq. 2 ranks highest."""
    brief = options.sae.model_copy(update={"steps": min(options.sae.steps, _SAE_STEPS)})
    sae = train_sae(clean, dataclasses.replace(options, sae=brief))
    selector = FeatureSelector(sae)
    for views, is_attacked in ((clean, False), (attacked, True)):
        for batch in views[:, : _SIDE**2].split(32):
            selector.add(batch, attacked=is_attacked)
    return sae.encoder.weight[selector.top(count)]


def _whitening(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of tokens [tokens, width], and the symmetric matrix that evens out their variance."""
    mean = tokens.mean(0)
    variances, axes = torch.linalg.eigh(torch.cov(tokens.T).double())
    gains = (variances + _WHITENING_FLOOR * variances.mean()).clamp_min(1e-12).rsqrt()
    return mean, ((axes * gains) @ axes.T).float()


def _draws(pool: Tensor, seed: int) -> Iterator[Tensor]:
    """Each step's tokens [views, tokens, width], chosen beforehand so that no step waits for the device."""
    views = torch.stack(list(shuffled_batches(torch.arange(len(pool)), _VIEWS, _STEPS, seed)))
    places = torch.randint(
        pool.shape[1], (_STEPS, _VIEWS, _SIDE**2), generator=torch.Generator().manual_seed(seed)
    )
    for chosen in (views[..., None] * pool.shape[1] + places).to(pool.device):
        yield functional.embedding(chosen, pool.flatten(0, 1))


@torch.enable_grad()
def _refine(start: Tensor, clean: Tensor, attacked: Tensor, seed: int) -> dict[str, Tensor]:
    """Trains in whitened coordinates, since a perturbation lies in directions where pictures vary little."""
    sample = torch.cat([clean[:, :32].flatten(0, 1), attacked[:, :32].flatten(0, 1)]).float()
    mean, whiten = _whitening(sample)
    rows = nn.Parameter(functional.normalize(torch.linalg.solve(whiten, start.T).T, dim=1).contiguous())
    thresholds = nn.Parameter(start.new_zeros(len(start)))
    weights = nn.Parameter(start.new_full((1, len(start)), 1 / math.sqrt(len(start))))
    offset = nn.Parameter(-0.4 * weights.detach().sum(1))
    optimiser = torch.optim.AdamW([rows, thresholds, weights, offset], _RATE, weight_decay=_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, total_steps=_STEPS, pct_start=0.1)

    def state() -> dict[str, Tensor]:
        weight = rows @ whiten
        bias = -thresholds - weight @ mean
        return {"rows.weight": weight, "rows.bias": bias, "weights.weight": weights, "weights.bias": offset}

    cover = torch.arange(2 * _VIEWS, device=start.device).ge(_VIEWS).float().view(-1, 1, 1, 1)
    for parts in zip(_draws(clean, seed), _draws(attacked, seed + 1), strict=True):
        tokens = torch.cat(parts)
        weight, bias, *head = state().values()
        logits = functional.linear(functional.linear(tokens.float(), weight, bias).relu(), *head)
        grid = logits.view(-1, 1, _SIDE, _SIDE)
        optimiser.zero_grad()
        paired_loss(grid, cover.expand_as(grid), [_SIDE]).backward()
        optimiser.step()
        schedule.step()
    return {name: value.detach() for name, value in state().items()}
