"""Trains the purifier: on pixels first, and then also on what vision encoders see in them."""

import logging
import time
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.settings import Settings
from pixelwall.fitting.purifier.pairs import Pairs
from pixelwall.models.families import Family
from pixelwall.models.runtime import fast_dtype
from pixelwall.models.surrogates import load_surrogate
from pixelwall.repair.purifier import Purifier

log = logging.getLogger(__name__)

_PIXEL_UNIT = 4 / 255
"""A mean error this large counts as a loss of one."""


class Stage(Settings):
    steps: PositiveInt
    seconds: PositiveFloat = 3600
    """The learning rate runs down over the steps or over this time, whichever is ahead."""
    batch: PositiveInt = 192
    side: PositiveInt = 128
    learning_rate: PositiveFloat
    feature_weight: NonNegativeFloat = 0


class Recipe(Settings):
    """The shipped weights had these steps. The loss was still falling at their end."""

    seed: int = 0
    warm_up: Stage = Stage(steps=4000, batch=8, side=64, learning_rate=3e-3)
    """Small enough for a CPU."""
    pixels: Stage = Stage(steps=260, batch=96, learning_rate=3e-3)
    features: Stage = Stage(steps=464, batch=40, side=112, learning_rate=1.5e-3, feature_weight=3)
    encoders: dict[str, tuple[PositiveInt, PositiveFloat]] = {  # noqa: RUF012
        "HuggingFaceTB/SmolVLM-256M-Instruct": (256, 0.7),
        "facebook/dinov2-small": (140, 0.3),
    }
    """The size that a crop is enlarged to, much as the model would enlarge it, and the share of the loss."""


class FeatureLoss:
    """One less the cosine between two images' tokens, at each quarter of an encoder's depth and pooled."""

    def __init__(self, name: str, size: int, share: float, device: torch.device) -> None:
        self.encoder, self.share = load_surrogate(name, device=device, size=size), share
        self._seen: list[Tensor] = []
        family = Family(self.encoder.model)
        for quarter in (1, 2, 3):
            block = family.point(f"vision.{max(0, family.depth('vision') * quarter // 4 - 1)}").module
            block.register_forward_hook(lambda _module, _inputs, output: self._seen.append(output))

    def __call__(self, pixels: Tensor, clean: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self._tokens(clean)
        distances = []
        for ours, theirs in zip(self._tokens(pixels), wanted, strict=True):
            # Standardised, or a few huge channels would be all that the cosine saw.
            spread, mean = torch.std_mean(theirs, (0, 1))
            ours, theirs = ((tokens - mean) / (spread + 1e-4) for tokens in (ours, theirs))
            distances.append(1 - functional.cosine_similarity(ours, theirs, dim=-1).mean())
        distances.append(1 - functional.cosine_similarity(ours.mean(1), theirs.mean(1), dim=-1).mean())
        return self.share * torch.stack(distances).mean()

    def _tokens(self, pixels: Tensor) -> list[Tensor]:
        self._seen = []
        last = self.encoder(pixels).tokens
        return [*(hidden.float() for hidden in self._seen), last]


def feature_losses(recipe: Recipe, device: torch.device) -> list[FeatureLoss]:
    return [FeatureLoss(name, size, share, device) for name, (size, share) in recipe.encoders.items()]


def train(purifier: Purifier, pairs: Pairs, stage: Stage, features: Sequence[FeatureLoss] = ()) -> int:
    """Runs one stage, and returns the number of steps that it took."""
    device = purifier.head.weight.device
    dtype, optimiser = fast_dtype(device), _Optimiser(purifier)
    start, step = time.monotonic(), 0
    while (progress := max(step / stage.steps, (time.monotonic() - start) / stage.seconds)) < 1:
        step += 1
        attacked, clean = pairs.batch(stage.batch, stage.side)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            repaired = attacked - purifier.perturbation(attacked)
        error = functional.l1_loss(repaired, clean) / _PIXEL_UNIT
        distance = sum((loss(repaired.clamp(0, 1), clean) for loss in features), error.new_zeros(()))
        (error + stage.feature_weight * distance).backward()
        optimiser.step(stage.learning_rate * min(step / 30, 1, (1 - progress) / 0.7))
        if step % 200 == 0:
            log.info("step %d: pixels %.3f, features %.3f", step, error.item(), distance.item())
    return step


class _Optimiser:
    """Muon on the inner kernels, which goes much further than Adam in a few thousand steps."""

    def __init__(self, purifier: Purifier) -> None:
        self.purifier = purifier
        inner = {
            module.weight
            for module in purifier.modules()
            if isinstance(module, nn.Conv2d) and module is not purifier.head
        }
        # Muon takes only matrices. These share the kernels' memory.
        self.matrices = {
            kernel: _matrix(kernel.detach()).requires_grad_()
            for kernel in purifier.parameters()
            if kernel in inner
        }
        rest = [value for value in purifier.parameters() if value not in inner]
        self.optimisers = (
            torch.optim.Muon(self.matrices.values(), weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0),
        )

    def step(self, learning_rate: float) -> None:
        nn.utils.clip_grad_norm_(self.purifier.parameters(), 2.0)
        for kernel, matrix in self.matrices.items():
            matrix.grad = None if kernel.grad is None else kernel.grad.permute(0, 2, 3, 1).flatten(1)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            optimiser.step()
        self.purifier.zero_grad()


def _matrix(kernel: Tensor) -> Tensor:
    """A channels-last kernel with one row an output channel. `view` fails rather than copy."""
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
