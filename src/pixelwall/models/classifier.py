"""An image classifier as an attacker sees it, and as it runs when deployed."""

import copy

import torch
from torch import Tensor
from torchvision.transforms.functional import center_crop, to_pil_image

from pixelwall.core.errors import ModelError
from pixelwall.models.runtime import fast_dtype
from pixelwall.models.surrogates import Surrogate, load_surrogate


class Classifier:
    """Maps pixels [B,3,H,W] in [0,1] to float32 logits.

    With `crop`, images go through the model's own resize and centre crop. Without, they are stretched to its
    input size, which leaves images of that size untouched, as most papers assume.
    """

    def __init__(self, model: Surrogate, *, crop: bool = True, dtype: torch.dtype | None = None) -> None:
        """`model` is in float32, and `dtype` is for the copy that gradient attacks use."""
        if not model.has_head:
            raise ModelError(f"{model.name} has no classification head")
        self.model = self.fast = model
        self.crop = crop
        dtype = dtype or fast_dtype(model.device)
        if dtype != model.dtype:
            self.fast = copy.deepcopy(model).cast(dtype)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def __call__(self, pixels: Tensor) -> Tensor:
        """Differentiable and fast. In bfloat16 it misses changes of under about one grey level."""
        return self.fast.logits(self._frame(pixels))

    def in_float32(self) -> Classifier:
        return Classifier(self.model, crop=self.crop, dtype=torch.float32)

    @torch.no_grad()
    def deployed(self, pixels: Tensor) -> Tensor:
        """In float32, from 8-bit images, through the library's own preprocessing."""
        levels = (pixels * 255).round()
        if not self.crop:
            return self.model.logits(levels / 255)
        inputs = [self.model.preprocess(to_pil_image(image)) for image in levels.to("cpu", torch.uint8)]
        return self.model.classify(torch.stack(inputs).to(self.device))

    def predict(self, pixels: Tensor) -> Tensor:
        return self.deployed(pixels).argmax(dim=1)

    def _frame(self, pixels: Tensor) -> Tensor:
        side = self.model.short_side
        if not self.crop or side is None:
            return pixels
        short = min(pixels.shape[2:])
        height, width = (length * side // short for length in pixels.shape[2:])
        return center_crop(self.model.resize(pixels, (height, width)), list(self.model.size))


def load_classifier(
    name: str,
    *,
    device: str | torch.device | None = None,
    crop: bool = True,
    dtype: torch.dtype | None = None,
) -> Classifier:
    """Load a timm or transformers classifier by hub name or from a folder."""
    return Classifier(load_surrogate(name, device=device, dtype=torch.float32), crop=crop, dtype=dtype)
