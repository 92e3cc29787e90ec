"""Pillow's decoders, held to our limits and errors."""

import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import IO, Any

from PIL import Image
from PIL.ExifTags import Base as Tag

from pixelwall.core.errors import ImageError, ImageTooLargeError
from pixelwall.images.limits import Limits

PREMULTIPLIED = "pixelwall.premultiplied"
"""A key of `Image.info`: the RGBA values are as stored, already multiplied by alpha."""

_OPENERS = {
    "JPEG": ("PIL.JpegImagePlugin", "jpeg_factory"),
    "PNG": ("PIL.PngImagePlugin", "PngImageFile"),
    "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "TIFF": ("PIL.TiffImagePlugin", "TiffImageFile"),
    "AVIF": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "HEIC": ("pillow_heif", "HeifImageFile"),
}
_PILLOW_PIXELS = 89_478_485  # Pillow's default guard.
_GUARD_LOCK = threading.RLock()


def open_as(name: str, file: IO[bytes], limits: Limits) -> Image.Image:
    """Open with the one decoder for the format. `Image.open` would hide why that decoder gave up."""
    file.seek(0)
    try:
        image = _opener(name)(file)
    except Image.DecompressionBombError:
        file.seek(0)
        with pillow_allows(limits.pixels):
            image = _opener(name)(file)
    if name in ("JPEG", "GIF", "BMP", "TIFF"):
        # Some libraries set `LOAD_TRUNCATED_IMAGES` for the whole process.
        image.load_read = partial(_read_or_fail, file)
    if name == "PNG" and "transparency" in image.info and image.tile:
        _scale_colour_key(image)
    return image


def load_frame(image: Any, index: int, size: tuple[int, int]) -> None:
    with pillow_allows(size[0] * size[1]):
        image.seek(index)
        if image.size != size:
            raise ImageError(f"corrupt {image.format}: frame {index} is not the size that its header gives")
        if image.format == "TIFF":
            _keep_premultiplied(image)
        image.load()


@cache
def _opener(name: str) -> Callable[[IO[bytes]], Any]:
    module, attribute = _OPENERS[name]
    try:
        return getattr(import_module(module), attribute)
    except ImportError as error:
        raise ImageError(f"reading {name} needs an extra: pip install 'pixelwall[heic]'") from error


def _read_or_fail(file: IO[bytes], size: int) -> bytes:
    if data := file.read(size):
        return data
    raise EOFError


def _scale_colour_key(image: Any) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not the value that marks them transparent."""
    layout, key = image.tile[0].args, image.info["transparency"]
    if layout == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif (top := {"L;2": 3, "L;4": 15}.get(layout)) and key <= top:
        image.info["transparency"] = key * 255 // top


def _keep_premultiplied(image: Any) -> None:
    """Pillow would divide by alpha and so erase colour stored under alpha 0, which other decoders show."""
    tags = image.tag_v2
    stored = image.mode == "RGBA" and tags.get(Tag.PlanarConfiguration, 1) == 1
    image.info[PREMULTIPLIED] = stored and image.tile[0].args[0].startswith("RGBa")
    if image.info[PREMULTIPLIED]:
        image.tile = [tile._replace(args=(tile.args[0].upper(), *tile.args[1:])) for tile in image.tile]


@contextmanager
def pillow_allows(pixels: int) -> Iterator[None]:
    """Pillow's own guard is process-wide and below our limit. Raise it only while a frame needs that."""
    if pixels <= _PILLOW_PIXELS:
        yield
        return
    with _GUARD_LOCK:
        before = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = before and max(before, pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turn every failure into `ImageError`: decoders raise nearly anything on a damaged file."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError("too large: over the limit on pixels") from error
    except MemoryError as error:
        raise ImageTooLargeError("too large: out of memory while decoding") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        if isinstance(error, struct.error | EOFError) or "truncated" in cause.lower():
            raise ImageError(f"truncated {name}: the data ends before the picture does") from error
        raise ImageError(f"truncated, corrupt or unsupported {name}: {cause}") from error
