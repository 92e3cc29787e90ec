"""The classic input transformations."""

import math
from dataclasses import dataclass
from io import BytesIO
from typing import ClassVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor, to_pil_image


@dataclass(frozen=True)
class Blur:
    """A Gaussian blur."""

    sigma: float = 1.5
    differentiable: ClassVar[bool] = True

    def __call__(self, pixels: Tensor) -> Tensor:
        reach = math.ceil(3 * self.sigma)
        offsets = torch.arange(-reach, reach + 1, device=pixels.device)
        kernel = (-0.5 * (offsets / self.sigma) ** 2).softmax(0).expand(3, 1, 1, -1)
        padded = functional.pad(pixels, (reach,) * 4, mode="replicate")
        across = functional.conv2d(padded, kernel, groups=3)
        return functional.conv2d(across, kernel.mT, groups=3).clamp(0, 1)


@dataclass(frozen=True)
class Jpeg:
    """Compression and decompression."""

    quality: int = 50
    differentiable: ClassVar[bool] = False

    def __call__(self, pixels: Tensor) -> Tensor:
        levels = (pixels.detach() * 255).round().to("cpu", torch.uint8)
        return torch.stack([self._resaved(image) for image in levels]).to(pixels.device) / 255

    def _resaved(self, levels: Tensor) -> Tensor:
        to_pil_image(levels).save(file := BytesIO(), "JPEG", quality=self.quality)
        return pil_to_tensor(Image.open(file))
