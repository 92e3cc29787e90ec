"""A universal patch against DETR: one small picture that disturbs detection wherever it is pasted."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from pixelwall.attacks.loop import ascend, gradient_of
from pixelwall.attacks.region import Region, to_8bit, uniform
from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.models.detr import Detections, Detr

MAX_TURN = math.radians(30)
SCALES = (0.5, 1.5)
ROUND_STEPS = 20
"""Adam starts afresh this often, so that the patch alone is enough to resume from."""


def baseline_patches(side: int, seed: int = 0) -> dict[str, Tensor]:
    """The three untrained patches, each [1,3,side,side]."""
    cells = torch.arange(side) * 8 // side
    return {
        "black": torch.zeros(1, 3, side, side),
        "checkerboard": ((cells[:, None] + cells) % 2).float().expand(1, 3, -1, -1),
        "noise": to_8bit(torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(seed))),
    }


def random_placements(like: Tensor, side: int, generator: torch.Generator) -> Tensor:
    """[B,4]: centre x and y in pixels, angle and scale, such that the whole patch is inside each image."""
    across, down, turn, scale = uniform((4, len(like)), generator, like)
    turn, scale = (2 * turn - 1) * MAX_TURN, SCALES[0] + (SCALES[1] - SCALES[0]) * scale
    reach = side / 2 * scale * (turn.cos() + turn.sin().abs())
    height, width = like.shape[2:]
    return torch.stack(
        [reach + across * (width - 2 * reach), reach + down * (height - 2 * reach), turn, scale], 1
    )


def paste(patch: Tensor, pixels: Tensor, placements: Tensor) -> Tensor:
    """`patch` [1,3,S,S] laid on each of `pixels` [B,3,H,W], differentiably."""
    centre_x, centre_y, turn, scale = placements.T[..., None, None]
    x = torch.arange(pixels.shape[3], device=pixels.device) + 0.5 - centre_x
    y = torch.arange(pixels.shape[2], device=pixels.device)[:, None] + 0.5 - centre_y
    grid = torch.stack([turn.cos() * x + turn.sin() * y, turn.cos() * y - turn.sin() * x], dim=3)
    with_alpha = pad(patch, (0, 0, 0, 0, 0, 1), value=1).expand(len(pixels), -1, -1, -1)
    layer = grid_sample(with_alpha, grid / (scale[..., None] * patch.shape[3] / 2), align_corners=False)
    return layer[:, :3] + (1 - layer[:, 3:]) * pixels


class DetrPatch(Settings):
    """How the patch is trained. It starts as the checkerboard."""

    steps: int = Field(default=200, ge=1)
    step_size: float = Field(default=24 / 255, gt=0)
    """Adam's rate at the start. It falls along a cosine."""
    side: int = Field(default=100, ge=8)
    """In pixels, before the random scale."""
    image_size: tuple[int, int] = (640, 480)
    """Width and height that every image is stretched to."""
    loss: Literal["shift", "suppress"] = "shift"
    """`shift` raises the KL from the clean classes plus the boxes' movement; `suppress` lowers confidence."""
    kl_weight: float = Field(default=1.0, ge=0)
    shift_weight: float = Field(default=5.0, ge=0)

    @property
    def rounds(self) -> int:
        return math.ceil(self.steps / ROUND_STEPS)

    def gain(self, clean: Detections, patched: Detections) -> Tensor:
        if self.loss == "suppress":
            return -patched.confidence.mean(dim=1)
        before, after = clean.logits.log_softmax(dim=2), patched.logits.log_softmax(dim=2)
        divergence = (before.exp() * (before - after)).sum(dim=2).mean(dim=1)
        # Weighted by confidence, since moving a box that nobody would draw is worth nothing.
        moved = (patched.boxes - clean.boxes)[..., :2].abs().sum(dim=2) * clean.confidence
        shift = moved.sum(dim=1) / clean.confidence.sum(dim=1).clamp_min(1)
        return self.kl_weight * divergence + self.shift_weight * shift

    def train(
        self,
        detr: Detr,
        images: Callable[[list[int]], Tensor],
        count: int,
        *,
        batch_size: int = 4,
        seed: int = 0,
        resume: tuple[int, Tensor] | None = None,
    ) -> Iterator[Tensor]:
        """Yields the 8-bit patch [1,3,S,S] after each of `rounds`.

        `images` gives pixels for indices below `count`. `resume` is the rounds done and the patch they gave.
        """
        if self.side * SCALES[1] * math.sqrt(2) > min(self.image_size):
            raise UsageError(
                f"a patch of side {self.side} does not fit in {self.image_size} once turned and scaled"
            )
        done, patch = resume or (0, baseline_patches(self.side)["checkerboard"])
        patch = patch.to(detr.device)
        generator = torch.Generator(detr.device)
        remembered: dict[int, tuple[Tensor, Tensor]] = {}

        def direction(current: Tensor) -> Tensor:
            chosen = torch.randperm(count, generator=generator, device=detr.device)[:batch_size].tolist()
            pixels = images(chosen).to(detr.device)
            if not remembered.keys() >= set(chosen):
                remembered.update(zip(chosen, zip(*detr(pixels), strict=True), strict=True))
            clean = Detections(*map(torch.stack, zip(*(remembered[index] for index in chosen), strict=True)))
            placements = random_placements(pixels, self.side, generator)
            return gradient_of(
                lambda trial: self.gain(clean, detr.fast(paste(trial, pixels, placements))), current
            )

        for round_ in range(done, self.rounds):
            generator.manual_seed((seed * 1_000_003 + round_) % 2**63)
            steps = min(ROUND_STEPS, self.steps - round_ * ROUND_STEPS)
            rate = self.step_size * (1 + math.cos(math.pi * round_ / self.rounds)) / 2
            patch = to_8bit(
                ascend(direction, Region.around(patch, 1), steps=steps, step_size=rate, update="adam")
            )
            yield patch
