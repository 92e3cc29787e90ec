"""Embedded ICC profiles."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

_MAX_PROFILE_BYTES = 8 * 2**20  # Print profiles reach 3 MB. The bound keeps the cache small.


def transform_to_srgb(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile changes nothing, or is broken or for other channels, which viewers also ignore."""
    if not isinstance(profile, bytes) or not 0 < len(profile) <= _MAX_PROFILE_BYTES:
        return None
    return _build(profile, mode)


@lru_cache(maxsize=16)
def _build(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    return None if mode != "CMYK" and _changes_nothing(transform, mode) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """The copies of sRGB differ by rounding. Applying one would add only noise, and a second scan."""
    ramp = np.arange(256, dtype=np.uint8)
    grid = np.stack(np.meshgrid(*[ramp[::15]] * 3), axis=-1).reshape(-1, 3)
    ramps = [
        np.outer(ramp, axis) for axis in np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]], np.uint8)
    ]
    probe = Image.fromarray(np.concatenate([grid, *ramps])[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() <= 1)
