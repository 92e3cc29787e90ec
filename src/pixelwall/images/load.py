"""The canonical picture of an input."""

from contextlib import closing

from PIL import Image

from pixelwall.images.frames import ImageSource
from pixelwall.images.limits import DEFAULT_LIMITS, Limits
from pixelwall.images.readings import read_all

__all__ = ["ImageSource", "load_image"]


def load_image(source: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> Image.Image:
    """The first frame as upright 8-bit sRGB, flattened on white, with no metadata.

    `source` is a path, a file's bytes, a PIL image, a uint8 array [height, width, channels] or a float
    tensor [channels, height, width] in [0, 1]. Anything else, or anything unreadable, raises `ImageError`.
    """
    with closing(read_all(source, limits=limits)) as readings:
        return next(readings).picture
