"""What the benchmarks of adaptive attackers share: ways to use a secret, and an attack on them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pixelwall.attacks.goals import MatchFeatures
from pixelwall.attacks.loop import ascend
from pixelwall.attacks.region import Region, to_8bit, unit
from pixelwall.firewall.keyed import keyed_view
from pixelwall.firewall.windows import WindowViews

VICTIM = "facebook/dinov2-small"
EPS = 16 / 255
TRIAL_FPR = 0.01
"""What each check on trial is allowed."""

Score = Callable[[Tensor, Generator], Tensor]


class Ideas:
    """Differentiable scores [batch] and a purifier. The generator stands for the secret."""

    def __init__(self, engine: WindowViews) -> None:
        self.net = engine.net

    def plain(self, pixels: Tensor, _: Generator) -> Tensor:
        return self.net.pool(self.net(pixels)).scores.amax(1)

    def ordinary(self, pixels: Tensor, rng: Generator) -> Tensor:
        """Lowest where the plain score is that of a typical clean photo."""
        return 3 * (self.plain(pixels, rng) + 3.5).abs() - 6

    def view(self, pixels: Tensor, rng: Generator) -> Tensor:
        return self.plain(keyed_view(pixels, [rng] * len(pixels)), rng)

    def subset(self, pixels: Tensor, rng: Generator) -> Tensor:
        """A keyed view, read by a keyed half of the rows."""
        layer = self.net.rows.per_layer[-1]
        kept = layer.weights.weight.new_tensor(2 * rng.integers(0, 2, layer.weights.in_features))
        with layer.weights.register_forward_pre_hook(lambda _, inputs: inputs[0] * kept):
            return self.view(pixels, rng)

    def screen(self, pixels: Tensor, rng: Generator) -> Tensor:
        """An unlike detector: the convolutional screen, on a keyed view."""
        votes = self.net.screen_votes(255 * keyed_view(pixels, [rng] * len(pixels)))
        return self.net.pool(votes).scores.amax(1)

    @staticmethod
    def warp(pixels: Tensor, rng: Generator) -> Tensor:
        """Light purification: a zoom of up to a tenth, a smooth warp of a few pixels, and faint noise."""
        count, _, side, _ = pixels.shape
        zoom = pixels.new_tensor(rng.uniform(0.9, 1, (count, 1, 1)) * np.eye(2, 3))
        ripple = pixels.new_tensor(rng.normal(0, 0.015, (count, 2, 8, 8)))
        ripple = functional.interpolate(ripple, side, mode="bicubic").permute(0, 2, 3, 1)
        grid = functional.affine_grid(zoom, list(pixels.shape), align_corners=False) + ripple
        warped = functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
        grain = torch.Generator(pixels.device).manual_seed(int(rng.integers(2**32)))
        return (warped + torch.empty_like(warped).normal_(0, 3 / 255, generator=grain)).clamp(0, 1)


def evade(
    goal: MatchFeatures,
    scores: Sequence[Score],
    steps: int,
    *,
    purifies: bool = True,
    eps: float = EPS,
    start: Tensor | None = None,
    seed: int = 0,
) -> Tensor:
    """Meets the goal and drives the scores far below zero, with fresh draws at each step."""
    rng = np.random.default_rng(seed)

    @torch.enable_grad()
    def direction(pixels: Tensor) -> Tensor:
        pixels = pixels.detach().requires_grad_()

        def pull(value: Tensor, weight: Tensor) -> Tensor:
            return weight.detach().view(-1, 1, 1, 1) * unit(torch.autograd.grad(value.sum(), pixels)[0])

        # Each term fades once it is safely met, which leaves the budget to the others.
        margin = goal(Ideas.warp(pixels, rng) if purifies else pixels).margin
        total = pull(margin, torch.sigmoid(10 * (0.25 - margin)))
        for score in (each(pixels, rng) for each in scores):
            total += pull(-score, 2 * torch.sigmoid(score + 3))
        return total

    region, size = Region.around(goal.clean, eps, None), min(1.5 / 255, eps / 6)
    return to_8bit(ascend(direction, region, steps=steps, step_size=size, update="adam", start=start))
