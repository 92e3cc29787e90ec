"""A baseline: adversarial training of a VLM's projector, with the rest of the model frozen."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from pixelwall.attacks.loop import ascend, gradient_of
from pixelwall.attacks.region import Region
from pixelwall.core.settings import Settings
from pixelwall.models.adapter import Adapter
from pixelwall.models.editing import projector_of
from pixelwall.models.families import Family


class ProjectorTraining(Settings):
    steps: PositiveInt = 200
    batch: PositiveInt = 8
    eps: PositiveFloat = 16
    """In grey levels."""
    attack_steps: PositiveInt = 5
    learning_rate: PositiveFloat = 3e-5
    seed: int = 0


def in_place_of_projector(family: Family, trained: nn.Module) -> AbstractContextManager[Any]:
    """Within this, the model's image tokens come from `trained`, which runs in float32."""
    return projector_of(family).register_forward_hook(
        lambda _module, args, output: trained(args[0].float()).to(output.dtype), prepend=True
    )


def train_projector(adapter: Adapter, clean: Tensor, config: ProjectorTraining) -> nn.Module:
    """A copy of the projector that gives attacked and clean pixels alike the original's clean tokens.

    Each batch is attacked anew, against the copy as it stands.
    """
    trained = copy.deepcopy(projector_of(adapter.family)).float()
    optimiser = torch.optim.Adam(trained.requires_grad_().parameters(), config.learning_rate)
    encode, generator = adapter.encoder("projector"), torch.Generator().manual_seed(config.seed)
    for _ in range(config.steps):
        pixels = clean[torch.randperm(len(clean), generator=generator)[: config.batch]].to(adapter.device)
        with torch.no_grad():
            wanted = encode(pixels).float()

        def distance(trial: Tensor, wanted: Tensor = wanted) -> Tensor:
            return (encode(trial).float() - wanted).square().mean((1, 2)) / wanted.var()

        with torch.enable_grad(), in_place_of_projector(adapter.family, trained):
            region = Region.around(pixels, config.eps / 255)
            noise = (2 * torch.rand(pixels.shape, generator=generator) - 1).to(adapter.device)
            attacked = ascend(
                lambda trial: gradient_of(distance, trial),
                region,
                steps=config.attack_steps,
                step_size=2 * config.eps / 255 / config.attack_steps,
                start=region.project(pixels + noise * config.eps / 255),
            )
            optimiser.zero_grad()
            (distance(attacked) + distance(pixels)).mean().backward()
        optimiser.step()
    return trained.requires_grad_(False)
