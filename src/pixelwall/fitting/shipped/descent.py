"""The loop that trains the shipped detector. It resumes, and shows hard windows more than once."""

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
_CHECKPOINT_EVERY = 250
_REPLAYED_BATCHES = 100
_EASIEST, _HARDEST, _FADE = 0.01, 2.0, 0.6


def in_fast_dtype(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def window_losses(logits: Tensor, cover: Tensor) -> Tensor:
    return paired_losses(
        logits, functional.avg_pool2d(cover / 255, cover.shape[-1] // logits.shape[-1]), _SPANS
    )


class Replay:
    """The latest windows, from which the hard ones are drawn again.

    Nearly all windows soon become easy, and the verdicts that matter are those on the few that do not.
    """

    def __init__(self, like: Batch, batches: int) -> None:
        self.size, self.next = batches * len(like.levels), 0
        self.kept = Batch(*(part.new_zeros(self.size, *part.shape[1:]) for part in like))
        self.priority = torch.zeros(self.size, device=like.levels.device)
        self.showings = torch.zeros_like(self.priority)

    def mixed(self, fresh: Batch) -> tuple[Batch, Tensor]:
        """The fresh windows and as many older ones, turned another way, with the place of each."""
        count, start = len(fresh.levels), self.next
        self.next = (start + count) % self.size
        for store, part in zip(self.kept, fresh, strict=True):
            store[start : start + count] = part
        self.priority[start : start + count], self.showings[start : start + count] = 1e-6, 0
        again = torch.multinomial(self.priority + 1e-30, count)
        levels, cover = (store[again] for store in self.kept)
        if torch.rand(()) < 0.5:
            levels, cover = levels.flip(2), cover.flip(3)
        if torch.rand(()) < 0.5:
            levels, cover = levels.transpose(1, 2), cover.mT
        places = torch.cat([torch.arange(start, start + count, device=again.device), again])
        return Batch(torch.cat([fresh.levels, levels]), torch.cat([fresh.cover, cover])), places

    def record(self, places: Tensor, losses: Tensor) -> None:
        """A window's claim fades with each showing, so that a hopeless one is not learned by heart."""
        self.priority[places] = (losses.clamp_max(_HARDEST) + _EASIEST) * _FADE ** self.showings[places]
        self.showings[places] += 1


def descend(
    rates: Mapping[nn.Module, float],
    losses_of: Callable[[Batch], dict[str, Tensor]],
    batches: Callable[[range], Iterable[Batch]],
    steps: int,
    device: torch.device,
    checkpoint: Path,
) -> None:
    """Trains each model at its own peak rate, going on from the checkpoint if there is one.

    `losses_of` gives each model's loss on each window. The first model's decide which are shown again.
    """
    models = nn.ModuleList(rates).to(device)
    groups = [{"params": list(model.parameters())} for model in models]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    start, totals, replay = 0, [], None
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        models.load_state_dict(saved["models"])
        optimiser.load_state_dict(saved["optimiser"])
        start = saved["step"]
    for step, fresh in enumerate(batches(range(start, steps)), start + 1):
        progress = (step - 0.5) / steps
        for group, rate in zip(optimiser.param_groups, rates.values(), strict=True):
            group["lr"] = rate * min(progress / 0.03, 1, (1 - progress) / 0.7)
        replay = replay or Replay(fresh, min(steps, _REPLAYED_BATCHES))
        batch, places = replay.mixed(fresh)
        losses = losses_of(batch)
        replay.record(places, next(iter(losses.values())).detach())
        stacked = torch.stack([each.mean() for each in losses.values()])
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
