"""The loop that every fixed-step gradient attack shares."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from pixelwall.attacks.region import PerImage, Region, per_image, unit

Direction = Callable[[Tensor], Tensor]
"""From pixels [B,3,H,W] to the way that the attacker wants to move them, in any scale."""

Update = Literal["sign", "momentum", "raw-momentum", "adam"]
"""`momentum` adds up directions of unit L1 norm, as MIM does; `raw-momentum` adds them as they come."""


def gradient_of(objective: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """The gradient of `objective`, which maps [B,3,H,W] to one value an image."""
    with torch.enable_grad():
        pixels = pixels.detach().requires_grad_()
        return torch.autograd.grad(objective(pixels).sum(), pixels)[0]


class Stepper:
    """Turns each direction into a move of about one unit a pixel."""

    ADAM_DECAYS = (0.9, 0.999)

    def __init__(self, update: Update, decay: float = 1.0) -> None:
        self.update, self.decay = update, decay
        self.mean: Tensor | float = 0.0
        self.square: Tensor | float = 0.0
        self.count = 0

    def __call__(self, direction: Tensor) -> Tensor:
        direction = direction.nan_to_num()
        if self.update == "sign":
            return direction.sign()
        if self.update == "adam":
            first, second = self.ADAM_DECAYS
            self.count += 1
            self.mean = mean = (1 - first) * direction + first * self.mean
            self.square = square = (1 - second) * direction.square() + second * self.square
            spread = (square / (1 - second**self.count)).sqrt()
            return mean / (1 - first**self.count) / (spread + 1e-12)
        self.mean = mean = (unit(direction, 1) if self.update == "momentum" else direction) + (
            self.decay * self.mean
        )
        return mean.sign()


@torch.no_grad()
def ascend(
    direction: Direction,
    region: Region,
    *,
    steps: int,
    step_size: PerImage,
    update: Update = "sign",
    decay: float = 1.0,
    start: Tensor | None = None,
    finished: Callable[[], bool] | None = None,
) -> Tensor:
    """Follow `direction` from `start` (by default the clean images), staying inside `region`.

    Nothing here waits for the device, unless `finished` does.
    """
    pixels = region.clean if start is None else start
    size, stepper = per_image(step_size, pixels), Stepper(update, decay)
    for _ in range(steps):
        pixels = region.project(torch.addcmul(pixels, size, stepper(direction(pixels))))
        if finished is not None and finished():
            break
    return pixels
