"""The set of images that an attacker may choose from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pixelwall.core.errors import UsageError

PerImage = float | Sequence[float] | Tensor
"""One value for the whole batch, or one for each image."""


def per_image(value: PerImage, like: Tensor) -> Tensor:
    """`value` as [B,1,1,1], to broadcast over the batch `like`."""
    values = torch.as_tensor(value, dtype=like.dtype, device=like.device).flatten()
    if len(values) not in (1, len(like)):
        raise UsageError(f"expected one value, or one for each of {len(like)} images; got {len(values)}")
    return values.expand(len(like)).view(-1, 1, 1, 1)


def norms(batch: Tensor, order: float = 2) -> Tensor:
    """Each image's norm, as [B,1,1,1]."""
    return torch.linalg.vector_norm(batch, order, dim=(1, 2, 3), keepdim=True)


def unit(batch: Tensor, order: float = 2) -> Tensor:
    """Each image scaled to norm one. Zero stays zero."""
    return batch / norms(batch, order).clamp_min(1e-30)


def choose(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` with one condition an image."""
    return torch.where(condition.view(-1, 1, 1, 1), chosen, otherwise)


def uniform(shape: Sequence[int], generator: torch.Generator, like: Tensor) -> Tensor:
    return torch.rand(tuple(shape), generator=generator, device=like.device)


def gaussian(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device)


def to_8bit(pixels: Tensor) -> Tensor:
    """The float image that saving `pixels` and reading it back gives."""
    return (pixels * 255).round() / 255


@dataclass(frozen=True)
class Region:
    """A box around each clean image. Its corners are 8-bit images, so rounding never leaves it."""

    clean: Tensor
    lower: Tensor
    upper: Tensor
    eps: Tensor
    """[B,1,1,1], rounded down to whole grey levels."""

    @classmethod
    def around(cls, clean: Tensor, eps: PerImage, mask: Tensor | None = None) -> Self:
        """Within `eps` of `clean` [B,3,H,W], and equal to it wherever `mask` [B or 1,1,H,W] is false."""
        budgets = torch.as_tensor(eps, dtype=torch.float64, device="cpu")
        if not ((budgets >= 0) & (budgets <= 1)).all():
            raise UsageError(f"eps is a share of the pixel range, from 0 to 1, such as 16 / 255; got {eps}")
        levels = (clean * 255).round()
        whole = per_image((budgets * 255 + 1e-4).floor(), clean)
        reach = whole if mask is None else whole * mask.to(clean.device, torch.bool)
        lower, upper = (levels - reach).clamp_min(0), (levels + reach).clamp_max(255)
        return cls(levels / 255, lower / 255, upper / 255, whole / 255)

    def project(self, pixels: Tensor) -> Tensor:
        return pixels.clamp(self.lower, self.upper)

    def random_point(self, generator: torch.Generator) -> Tensor:
        return torch.lerp(self.lower, self.upper, uniform(self.clean.shape, generator, self.clean))

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.clean[rows], self.lower[rows], self.upper[rows], self.eps[rows])
