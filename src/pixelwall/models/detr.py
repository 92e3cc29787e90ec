"""DETR as a frozen, differentiable function of [0,1] pixels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pixelwall.core.errors import ModelError
from pixelwall.models.runtime import fast_dtype, pick_device
from pixelwall.models.surrogates import read_config

DEFAULT_DETR = "facebook/detr-resnet-50"


class Detections(NamedTuple):
    """Every object query's output, in float32."""

    logits: Tensor
    """[B,Q,classes + 1]; the last is "no object"."""
    boxes: Tensor
    """[B,Q,4]: centre x, centre y, width and height, as shares of the image."""

    @property
    def confidence(self) -> Tensor:
        """[B,Q]: the probability of the likeliest real class."""
        return self.logits.softmax(dim=2)[..., :-1].amax(dim=2)


class Detr:
    """Takes pixels [B,3,H,W] at the size they come in."""

    def __init__(self, model: Any, mean: list[float], std: list[float]) -> None:
        self.model = model.eval().requires_grad_(False)
        self.device: torch.device = model.device
        self._mean, self._std = (torch.tensor(each, device=self.device).view(3, 1, 1) for each in (mean, std))

    def __call__(self, pixels: Tensor) -> Detections:
        output = self.model(pixel_values=(pixels - self._mean) / self._std)
        return Detections(output.logits.float(), output.pred_boxes.float())

    def fast(self, pixels: Tensor) -> Detections:
        """In mixed precision: good for gradients, too coarse for measuring a box's shift."""
        with torch.autocast(
            self.device.type, torch.bfloat16, enabled=fast_dtype(self.device) == torch.bfloat16
        ):
            return self(pixels)


def load_detr(name: str = DEFAULT_DETR, *, device: str | torch.device | None = None) -> Detr:
    from transformers import AutoImageProcessor, DetrForObjectDetection

    if read_config(name).get("model_type") != "detr":
        raise ModelError(f"{name} is not a DETR model; try {DEFAULT_DETR}")
    model = DetrForObjectDetection.from_pretrained(name, dtype=torch.float32).to(pick_device(device))
    processor = AutoImageProcessor.from_pretrained(name)
    return Detr(model, list(processor.image_mean), list(processor.image_std))
