"""Arrays and tensors as PIL images."""

from typing import Any

import numpy as np
from PIL import Image

from pixelwall.core.errors import ImageError
from pixelwall.images.limits import Limits

_CHANNELS = (1, 3, 4)
_ROUNDING_SLACK = 1e-3  # Undoing a normalisation leaves values like -3e-8. This is a quarter of one level.


def from_array(array: np.ndarray, limits: Limits) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in _CHANNELS or not array.size:
        raise ImageError(
            f"an array must be uint8 HWC with 1, 3 or 4 channels, not {array.dtype} {list(array.shape)}"
        )
    limits.check_frame((array.shape[1], array.shape[0]))
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def from_tensor(tensor: Any, limits: Limits) -> Image.Image:
    if (
        not tensor.is_floating_point()
        or tensor.ndim != 3
        or len(tensor) not in _CHANNELS
        or not tensor.numel()
    ):
        raise ImageError(
            f"a tensor must be float CHW with 1, 3 or 4 channels, not {tensor.dtype} {list(tensor.shape)}"
        )
    limits.check_frame((tensor.shape[2], tensor.shape[1]))
    values = tensor.detach().float()
    low, high = map(float, values.aminmax())
    if not (low >= -_ROUNDING_SLACK and high <= 1 + _ROUNDING_SLACK):  # Written so that NaN fails.
        raise ImageError(f"a tensor must be in [0, 1], not normalised; this one spans {low:g} to {high:g}")
    return from_array((values * 255).round_().byte().permute(1, 2, 0).cpu().numpy(), limits)
