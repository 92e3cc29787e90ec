"""The loss for training a token scorer on attacked pictures beside their clean twins."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def paired_loss(logits: Tensor, cover: Tensor, spans: Sequence[int], clean_weight: float = 3.0) -> Tensor:
    return paired_losses(logits, cover, spans, clean_weight).mean()


def paired_losses(logits: Tensor, cover: Tensor, spans: Sequence[int], clean_weight: float = 3.0) -> Tensor:
    """For each picture, a loss on each token plus one on the region that would decide its verdict.

    Args:
        logits: [pictures, kinds, rows, columns].
        cover: the same shape; how much of each token an attack of that kind covers, from 0 to 1.
        spans: for each kind, the side in tokens of the smallest region searched.
        clean_weight: how much worse a false alarm is than a miss.
    """
    logits = logits.float()
    tokens = functional.binary_cross_entropy_with_logits(logits, cover, reduction="none").mean((2, 3))
    area = cover.sum((2, 3))
    attacked = (logits * cover).sum((2, 3)) / area.clamp_min(1e-6)
    regions = [functional.avg_pool2d(logits[:, kind], span, stride=1) for kind, span in enumerate(spans)]
    worst = torch.stack([region.amax((1, 2)) for region in regions], 1)
    verdicts = torch.where(
        area > 0, functional.softplus(-attacked), clean_weight * functional.softplus(worst)
    )
    return (tokens + 0.5 * verdicts).sum(1)
