"""The one place that enforces the budget, rounds to 8 bits and decides success."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pixelwall.attacks.base import Attack, Task
from pixelwall.attacks.defence import Defence
from pixelwall.attacks.goals import Goal
from pixelwall.attacks.region import PerImage, Region, norms, to_8bit
from pixelwall.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A batch of attacked images, and what they achieve exactly as a PNG would hold them."""

    pixels: Tensor
    """[B,3,H,W] in [0,1], on the 8-bit grid."""
    success: Tensor
    """[B] bool: the model is fooled, after the defence's purifier if there is one."""
    passed: Tensor
    """[B] bool: the defence's detector, if there is one, lets the image through."""
    linf: Tensor
    """[B]: the largest change to any value, in grey levels."""
    l2: Tensor
    """[B]: the length of the change, with pixels in [0,1]."""
    details: dict[str, list[Any]]

    @property
    def levels(self) -> Tensor:
        """The images as uint8 [B,3,H,W]."""
        return (self.pixels * 255).round().to(torch.uint8)


@torch.no_grad()
def run_attack(
    attack: Attack,
    goal: Goal,
    clean: Tensor,
    *,
    eps: PerImage = 16 / 255,
    mask: Tensor | None = None,
    defence: Defence | None = None,
    seed: int | torch.Generator = 0,
) -> Outcome:
    """Attack `clean` [B,3,H,W] in [0,1], changing no value by more than `eps` and none outside `mask`.

    `mask` is bool [B or 1,1,H,W]. With `eps=1` it gives an unbounded local patch. The outcome is judged
    under `defence`, but only an `Adaptive` attack makes use of knowing it.
    """
    if clean.ndim != 4 or clean.shape[1] != 3 or not len(clean) or not clean.is_floating_point():
        raise UsageError(f"expected float images [B,3,H,W]; got {clean.dtype} {list(clean.shape)}")
    if not ((clean >= 0) & (clean <= 1)).all():
        raise UsageError("images must lie in [0,1]; normalise them inside the model")
    region = Region.around(clean.float(), eps, mask)
    generator = seed if isinstance(seed, torch.Generator) else torch.Generator(clean.device).manual_seed(seed)
    proposal = attack.propose(Task(goal, region, generator, defence))
    pixels = to_8bit(region.project(proposal.detach().where(proposal.isfinite(), region.clean)))
    defence = defence or Defence()
    achieved, details = goal.judge(defence.purified(pixels))
    change = pixels - region.clean
    return Outcome(
        pixels=pixels,
        success=achieved,
        passed=~defence.flagged(pixels),
        linf=(norms(change, torch.inf).flatten() * 255).round().long(),
        l2=norms(change).flatten(),
        details=details,
    )
