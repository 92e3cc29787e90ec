"""Universal patches for the shipped detector to train on.

A briefly optimised patch is noise; a converged one shows saturated parts of its target class. Small scenes
and smoothed gradients reach that look in seconds.
"""

from collections.abc import Sequence

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.loop import ascend, gradient_of
from pixelwall.attacks.region import Region
from pixelwall.fitting.distortions import log_uniform, pick
from pixelwall.models.surrogates import Surrogate

SCENE = 96
"""The side of the photos that a patch is pasted on. The models must be loaded at this size."""
MODELS = {
    "timm/resnet18.tv_in1k": 6,
    "timm/resnet18.a1_in1k": 2,
    "timm/mobilenetv3_small_100.lamb_in1k": 1.5,
    "timm/resnet50.a1_in1k": 0.5,
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": 1.5,
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": 1,
}
"""With how often each is attacked."""
_CLASSES = 1000


def make_patches(
    models: Sequence[Surrogate], photos: Tensor, steps: int, rng: Generator, generator: torch.Generator
) -> Tensor:
    """For each photo, a uint8 patch that makes a class of its own win wherever it lies on any of them."""
    count, side, device = len(photos), pick(rng, (32, 40, 50, 50, 50, 64)), photos.device
    classes = torch.randint(_CLASSES, (count,), generator=generator, device=device)
    # In a whole picture the patch would be a small part of the pooled features, and the loss as far from met.
    dilution = (SCENE / 224) ** 2

    def logits(patches: Tensor) -> Tensor:
        scenes = _pasted(generator, photos, patches)
        return dilution * torch.stack([model.logits(scenes) for model in models]).mean(0)

    goal = Misclassify(logits, classes, True)
    smoothing = torch.tensor(rng.uniform(0, 1, (count, 1, 1, 1)) ** 0.5, dtype=torch.float32, device=device)

    def direction(patches: Tensor) -> Tensor:
        gradient = gradient_of(goal.gain, patches)
        return gradient.lerp(functional.avg_pool2d(gradient, 3, 1, 1), smoothing)

    noise = torch.rand(count, 3, side, side, generator=generator, device=device)
    patches = pick(rng, (noise, torch.full_like(noise, 0.5)), (1, 2))
    region, size = Region.around(patches, 1.0, None), log_uniform(rng, 14, 40) / 255
    for share, rate in ((0.6, size), (0.4, size / 3)):
        patches = ascend(
            direction,
            region,
            steps=max(1, round(share * steps)),
            step_size=rate,
            update="adam",
            start=patches,
        )
    return (patches * 255).round().byte().cpu()


def _pasted(generator: torch.Generator, photos: Tensor, patches: Tensor) -> Tensor:
    """Each patch on some photo, at a random place and angle."""
    count, zoom = len(patches), photos.shape[-1] / patches.shape[-1]
    angle, x, y = 2 * torch.rand(3, count, generator=generator, device=patches.device) - 1
    cos, sin = (0.4 * angle).cos(), (0.4 * angle).sin()
    rotation = zoom * torch.stack([cos, -sin, sin, cos], 1).view(count, 2, 2)
    shift = rotation @ (torch.stack([x, y], 1)[..., None] * (1 - 1.2 / zoom))
    grid = functional.affine_grid(torch.cat([rotation, shift], 2), list(photos.shape), align_corners=False)
    layer = functional.grid_sample(
        functional.pad(patches, (0, 0, 0, 0, 0, 1), value=1), grid, align_corners=False
    )
    order = torch.randperm(count, generator=generator, device=patches.device)
    return layer[:, :3] + (1 - layer[:, 3:]) * photos[order]
