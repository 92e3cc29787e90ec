"""What both stages of training share: the loss, and a loop that resumes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.fitting.paired import paired_losses
from pixelwall.fitting.shipped.examples import Batch
from pixelwall.models.runtime import fast_dtype
from pixelwall.store.folder import atomic_file

log = logging.getLogger(__name__)

_SPANS = (6, 3, 8)
"""Of each kind's smallest search, in tokens."""
_CHECKPOINT_EVERY = 50


def in_fast_dtype(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def window_losses(logits: Tensor, cover: Tensor) -> Tensor:
    return paired_losses(logits, functional.avg_pool2d(cover, cover.shape[-1] // logits.shape[-1]), _SPANS)


def descend(
    rates: Mapping[nn.Module, float],
    losses_of: Callable[[Batch], dict[str, Tensor]],
    batches: Callable[[range], Iterable[Batch]],
    steps: int,
    device: torch.device,
    checkpoint: Path,
) -> None:
    """Trains each model at its own peak rate, going on from the checkpoint if there is one."""
    models = nn.ModuleList(rates).to(device)
    groups = [{"params": list(model.parameters())} for model in models]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.05)
    start, totals = 0, []
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        models.load_state_dict(saved["models"])
        optimiser.load_state_dict(saved["optimiser"])
        start = saved["step"]
    for step, batch in enumerate(batches(range(start, steps)), start + 1):
        progress = (step - 0.5) / steps
        for group, rate in zip(optimiser.param_groups, rates.values(), strict=True):
            group["lr"] = rate * min(progress / 0.03, 1, (1 - progress) / 0.7)
        losses = losses_of(batch)
        stacked = torch.stack(list(losses.values()))
        optimiser.zero_grad()
        stacked.sum().backward()
        for model in models:
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimiser.step()
        totals.append(stacked.detach())
        if step % _CHECKPOINT_EVERY == 0 or step == steps:
            means, totals = torch.stack(totals).mean(0).tolist(), []
            log.info(
                "step %d: %s", step, {name: round(mean, 3) for name, mean in zip(losses, means, strict=True)}
            )
            state = {"models": models.state_dict(), "optimiser": optimiser.state_dict(), "step": step}
            with atomic_file(checkpoint) as staged:
                torch.save(state, staged)
