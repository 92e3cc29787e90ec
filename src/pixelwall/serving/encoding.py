"""The file that the model gets: written here from bare pixels, and small enough for the upstream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from PIL import Image

from pixelwall.images.load import load_image
from pixelwall.serving.config import MEGA, Config

_QUALITIES = (95, 85, 75)
_LEAST_GROWTH = 2**16
"""Any image may grow by this much, or a request near the limit would have its small images ruined."""


@dataclass(frozen=True)
class Encoded:
    picture: Image.Image
    """What `data` decodes to. This is the picture to scan."""
    data: bytes
    media_type: str


def encode(picture: Image.Image, budget: int) -> Encoded:
    """A PNG if one fits in `budget` bytes, else the best JPEG that does, shrunk only as a last resort.

    A client's own JPEG is never passed on, because coefficients can be chosen to overflow in one decoder
    and not in another. Ours has full-size chroma, which leaves decoders only their rounding to differ on.
    """
    try:
        file = _Bounded(budget)
        picture.save(file, "PNG", compress_level=1)
        return Encoded(picture, file.getvalue(), "image/png")
    except _Overflow:
        pass
    for quality in _QUALITIES:
        if len(data := _jpeg(picture, quality)) <= budget:
            break
    scale = 1.0
    while len(data) > budget:
        scale *= 0.95 * math.sqrt(budget / len(data))
        width, height = (max(1, round(side * scale)) for side in picture.size)
        data = _jpeg(picture.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3), quality)
    return Encoded(load_image(data), data, "image/jpeg")


def budgets(sizes: Sequence[int], body_size: int, config: Config) -> list[int]:
    """The bytes that each file may take once re-encoded, if the request is now `body_size` long.

    A file may always keep its size: if that is past a limit, re-encoding is not the cause.
    """
    image_limit = int(config.upstream_image_mb * MEGA) // 4 * 3 - 48  # Less base64 and the URI's header.
    spare = (config.upstream_body_mb * MEGA - body_size) * 3 / 4 / len(sizes)
    # A power of two, so that a growing conversation seldom changes what its earlier images are cached as.
    growth = 2 ** int(math.log2(max(spare, _LEAST_GROWTH)))
    return [max(size, min(image_limit, size + growth), 1024) for size in sizes]


def _jpeg(picture: Image.Image, quality: int) -> bytes:
    file = BytesIO()
    picture.save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


class _Overflow(Exception):
    pass


class _Bounded(BytesIO):
    """Stops an encoder as soon as it passes the budget: a large photo's PNG takes a second to finish."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.budget = budget

    def write(self, data: Any, /) -> int:
        if self.tell() + len(data) > self.budget:
            raise _Overflow
        return super().write(data)
