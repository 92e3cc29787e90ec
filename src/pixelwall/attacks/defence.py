"""A defence as an attacker sees it: a few callables on pixels [B,3,H,W] in [0,1]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Defence:
    """A detector, a purifier, or both. The detector sees the image before it is purified."""

    soft_margin: Callable[[Tensor], Tensor] | None = None
    """[B], differentiable: the detector's score minus its threshold, or a smooth stand-in for that."""
    flags: Callable[[Tensor], Tensor] | None = None
    """[B] bool: the real detector's decision. By default, a positive `soft_margin`."""
    purify: Callable[[Tensor], Tensor] | None = None
    """What the model is given in place of the image. It keeps the shape, and may be random."""
    differentiable: bool = False
    """Whether to differentiate `purify`. If not, its gradient is taken as the identity's (BPDA)."""

    def purified(self, pixels: Tensor) -> Tensor:
        if self.purify is None:
            return pixels
        if self.differentiable:
            return self.purify(pixels)
        return self.purify(pixels.detach()).detach().to(pixels) + (pixels - pixels.detach())

    @torch.no_grad()
    def flagged(self, pixels: Tensor) -> Tensor:
        if self.flags is not None:
            return torch.as_tensor(self.flags(pixels), dtype=torch.bool, device=pixels.device)
        if self.soft_margin is not None:
            return ~(self.soft_margin(pixels) <= 0)  # A NaN does not pass.
        return torch.zeros(len(pixels), dtype=torch.bool, device=pixels.device)
