"""Random resized crops of a whole batch at once, differentiable and repeatable on any device."""

import math

import torch
from torch import Tensor

from pixelwall.attacks.region import uniform

ASPECTS = (3 / 4, 4 / 3)


def random_boxes(like: Tensor, area: tuple[float, float], generator: torch.Generator) -> Tensor:
    """One box for each image of `like`: [B,4] of top, left, height and width, as shares of the image.

    The aspect is relative to the image's own, and is drawn from those that fit, so no draw is rejected.
    """
    share, shape, down, across = uniform((4, len(like)), generator, like)
    share = area[0] + (area[1] - area[0]) * share
    widest = (-share.log()).clamp_max(math.log(ASPECTS[1]))
    aspect = ((2 * shape - 1) * widest).exp()
    height, width = (share / aspect).sqrt(), (share * aspect).sqrt()
    return torch.stack([down * (1 - height), across * (1 - width), height, width], dim=1)


def resized_crops(boxes: Tensor, pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Each image's box, resampled to `size` with an antialiased bilinear filter."""
    top, left, height, width = boxes.unbind(1)
    rows = _filters(top, height, pixels.shape[2], size[0])
    columns = _filters(left, width, pixels.shape[3], size[1])
    # Two matrix products: unlike grid_sample's, their gradient is deterministic on a GPU.
    return rows[:, None] @ pixels @ columns.mT[:, None]


def _filters(start: Tensor, length: Tensor, source: int, output: int) -> Tensor:
    """[B,output,source]: the weight of each source pixel in each output pixel."""
    stride = (length * source / output).view(-1, 1, 1)
    places = torch.arange(output, device=start.device).view(1, -1, 1) + 0.5
    centres = start.view(-1, 1, 1) * source + places * stride
    distances = (torch.arange(source, device=start.device) + 0.5 - centres).abs()
    weights = (1 - distances / stride.clamp_min(1)).clamp_min(0)
    return weights / weights.sum(dim=2, keepdim=True)
