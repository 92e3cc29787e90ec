"""The second stage of training: the screen, and the rows' votes for patches.

The adapter and the votes for perturbation are left alone. Training them further in a CPU's small batches
only trades one kind of error for another.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.detectors.rows import LayerRows, RowScorer
from pixelwall.detectors.screen import Screen
from pixelwall.firewall.backbone_cache import Tokens
from pixelwall.fitting.shipped.descent import descend, in_fast_dtype, window_losses
from pixelwall.fitting.shipped.examples import KINDS, Batch

_FLOOR = 0.15
"""Added to each loss when drawing, so that easy windows still have their turn."""
_PATCH = KINDS.index("patch")
_TOKENS_ON_SPOT, _SHARE_ELSEWHERE = 12, 0.08
_FIT_STEPS, _FIT_BATCH, _FIT_RATE = 2500, 512, 3e-3


def polish_screen(
    screen: Screen, batches: Callable[[range], Iterable[Batch]], steps: int, rate: float, checkpoint: Path
) -> None:
    """Spends its gradients on half of each batch, drawn by loss and weighed so that the mean is unbiased."""
    device = screen.head.weight.device

    def each(batch: Batch) -> Tensor:
        with in_fast_dtype(device):
            return window_losses(screen(255 * batch.pixels), batch.cover)

    def losses(batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            rows, boost = _drawn(each(batch) + _FLOOR, 0.5)
        return {"screen": boost @ each(Batch(batch.pixels[rows], batch.cover[rows])) / len(batch.pixels)}

    screen.to(memory_format=torch.channels_last).requires_grad_()
    descend({screen: rate}, losses, batches, steps, device, checkpoint)


def _drawn(sizes: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Priority sampling: a share of the rows, and one over the chance that each had."""
    priorities, rows = (sizes / torch.rand_like(sizes)).sort(descending=True)
    count = max(1, round(share * len(sizes)))
    return rows[:count], (priorities[count] / sizes[rows[:count]]).clamp_min(1)


def refit_patch_votes(rows: RowScorer, backbone: Tokens, batches: Iterable[Batch]) -> None:
    """A logistic regression from all rows' outputs to whether a token lies on a patch."""
    layers = cast(list[LayerRows], rows.per_layer)
    outputs, on_patch = [], []
    with torch.no_grad():
        for pixels, cover in batches:
            tokens = backbone(pixels)
            grid = round(tokens[rows.layers[0]].shape[1] ** 0.5)
            share = functional.adaptive_avg_pool2d(cover[:, _PATCH], grid).flatten(1)
            kept = _sampled_tokens(share)
            outputs.append(rows.responses({name: each[kept] for name, each in tokens.items()}).half())
            on_patch.append(share[kept] > 0.5)
    fitted = _logistic_regression(torch.cat(outputs), torch.cat(on_patch))
    with torch.no_grad():
        for layer, weight in zip(layers, fitted.weight[0].chunk(len(layers)), strict=True):
            layer.weights.weight[_PATCH] = weight * len(layers)  # A vote is the mean over the layers.
            layer.weights.bias[_PATCH] = fitted.bias[0]


def _sampled_tokens(share: Tensor) -> Tensor:
    """A few on each patch, as many on the sticker in its twin, and some elsewhere. None on a patch's edge."""
    patched, _, hard = (share > 0.5).chunk(3)
    spot = torch.cat([patched, patched, hard])
    chance = torch.where(spot, _TOKENS_ON_SPOT / spot.sum(1, keepdim=True).clamp_min(1), _SHARE_ELSEWHERE)
    return (torch.rand_like(share) < chance) & ((share > 0.5) | (share == 0))


def _logistic_regression(inputs: Tensor, labels: Tensor) -> nn.Linear:
    model = nn.Linear(inputs.shape[1], 1, device=inputs.device)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    for step in range(_FIT_STEPS):
        optimiser.param_groups[0]["lr"] = _FIT_RATE * (1 - step / _FIT_STEPS)
        rows = torch.randint(len(inputs), (_FIT_BATCH,), device=inputs.device)
        logits = model(inputs[rows].float())[:, 0]
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(logits, labels[rows].float()).backward()
        optimiser.step()
    return model
