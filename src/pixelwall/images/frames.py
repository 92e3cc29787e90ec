"""From any source to its decoded frames, within the limits."""

from __future__ import annotations

import os
import stat
import struct
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from io import BytesIO
from itertools import count
from typing import IO, TYPE_CHECKING, TypeAlias, Union

import numpy as np
from PIL import Image

from pixelwall.core.errors import ImageError, ImageTooLargeError
from pixelwall.images import arrays, headers
from pixelwall.images.formats import HEAD_BYTES, SUPPORTED, sniff
from pixelwall.images.limits import Limits

if TYPE_CHECKING:
    from torch import Tensor

ImageSource: TypeAlias = Union[
    str, os.PathLike[str], bytes, bytearray, memoryview, Image.Image, np.ndarray, "Tensor"
]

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
_PILLOW_GUARD = threading.RLock()


@dataclass(frozen=True)
class Frame:
    image: Image.Image
    """Decoded, in the file's own mode. Valid until the next frame is asked for."""
    index: int
    file_pixels: int
    disposable: bool
    """Nothing else will read or overwrite these pixels, so they need not be copied."""


def decode_frames(source: ImageSource, limits: Limits) -> Generator[Frame, None, None]:
    """Every frame, beginning with the one that a viewer shows."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            yield from _from_file(stack.enter_context(open_regular(source)), limits)
        elif isinstance(source, bytes | bytearray | memoryview):
            yield from _from_file(BytesIO(source), limits)
        else:
            yield from _from_memory(source, limits)


def open_regular(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a file for reading. A pipe or device is refused, since it could block or never end."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
            raise ImageError("not a regular file")
        return open(path, "rb")  # noqa: PTH123
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _from_memory(source: object, limits: Limits) -> Iterator[Frame]:
    torch = sys.modules.get("torch")  # Whoever made a tensor has imported it.
    if isinstance(source, np.ndarray):
        image = arrays.from_array(source, limits)
    elif torch and isinstance(source, getattr(torch, "Tensor", ())):
        image = arrays.from_tensor(source, limits)
    elif isinstance(source, Image.Image):
        image = source
    else:
        raise ImageError(f"expected a path, bytes, PIL image, array or tensor, not {type(source).__name__}")
    if not image.width or not image.height:
        raise ImageError("the image has no pixels")
    shown = image.tell()
    try:
        with decoding(image.format or "image"):
            yield from _decode(image, _frame_sizes(image, limits), limits, ours=image is not source)
    finally:
        if image.tell() != shown:
            with decoding(image.format or "image"):
                image.seek(shown)


def _from_file(file: IO[bytes], limits: Limits) -> Iterator[Frame]:
    with decoding("file"):
        head = file.read(HEAD_BYTES)
        limits.check_bytes(file.seek(0, os.SEEK_END))
    name = sniff(head)
    if not head:
        raise ImageError("the file is empty")
    if name is None or name not in SUPPORTED:
        found = f"unsupported format: {name}" if name else "not a recognised image"
        raise ImageError(f"{found} (the supported formats are {', '.join(SUPPORTED)})")
    with decoding(name):
        sizes = dict(enumerate(headers.gif_sizes(file, limits))) if name == "GIF" else None
        if name == "PNG":
            headers.check_png_size(file, limits)
        image = _open(file, name, limits)
        sizes = sizes or _frame_sizes(image, limits)
        if name == "JPEG" and image.info.get("progressive"):
            headers.check_jpeg_scans(file, len(sizes))
        yield from _decode(image, sizes, limits, ours=True)


@cache
def _opener(name: str) -> Callable[[IO[bytes]], Image.Image]:
    module, attribute = _OPENERS[name]
    try:
        return getattr(import_module(module), attribute)
    except ImportError as error:
        raise ImageError(f"reading {name} needs an extra: pip install 'pixelwall[heic]'") from error


def _open(file: IO[bytes], name: str, limits: Limits) -> Image.Image:
    """Open with the one decoder for the format. `Image.open` would hide why that decoder gave up."""
    file.seek(0)
    try:
        return _opener(name)(file)
    except Image.DecompressionBombError:
        file.seek(0)
        with _pillow_allows(limits.pixels):
            return _opener(name)(file)


def _frame_sizes(image: Image.Image, limits: Limits) -> dict[int, tuple[int, int]]:
    """The size of each frame by its index, from the headers alone."""
    shown = image.tell()
    sizes: dict[int, tuple[int, int]] = {}
    pixels = 0
    for index, size in _declared_frames(image):
        sizes[index] = size
        pixels = limits.check_frame(size, frames=len(sizes), pixels_before=pixels)
    return {shown: sizes[shown]} | sizes


def _declared_frames(image: Image.Image) -> Iterator[tuple[int, tuple[int, int]]]:
    if image.format not in ("TIFF", "MPO", "HEIF") or not getattr(image, "is_animated", False):
        # An animation's frames share one canvas, and seeking among them would decode.
        yield from ((index, image.size) for index in range(getattr(image, "n_frames", 1)))
        return
    for index in count():
        try:
            image.seek(index)
        except EOFError:
            return
        except (ValueError, SyntaxError):
            if image.format == "MPO" and index:
                return  # Editors drop a camera's extra pictures but keep the index that lists them.
            raise
        yield index, image.size


def _decode(
    image: Image.Image, sizes: dict[int, tuple[int, int]], limits: Limits, *, ours: bool
) -> Iterator[Frame]:
    file_pixels = sum(width * height for width, height in sizes.values())
    for index, (width, height) in sizes.items():
        with _pillow_allows(width * height):
            image.seek(index)
            limits.check_frame(image.size)
            image.load()
        yield Frame(image, index, file_pixels, disposable=ours and len(sizes) == 1)


@contextmanager
def _pillow_allows(pixels: int) -> Iterator[None]:
    """Pillow's own guard is process-wide and below our limit. Raise it only while a frame needs that."""
    if not _guard_raised and (Image.MAX_IMAGE_PIXELS is None or pixels <= Image.MAX_IMAGE_PIXELS):
        yield
        return
    with _PILLOW_GUARD:
        before = Image.MAX_IMAGE_PIXELS
        _guard_raised.append(True)
        Image.MAX_IMAGE_PIXELS = before and max(before, pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before
            _guard_raised.pop()


_guard_raised: list[bool] = []


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Decoders raise nearly any exception on a damaged file."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError("too large: over the limit on pixels") from error
    except MemoryError as error:
        raise ImageTooLargeError("too large: out of memory while decoding") from error
    except (struct.error, EOFError) as error:
        raise ImageError(f"truncated {name}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        state = "truncated" if "truncated" in cause.lower() else "corrupt or unsupported"
        raise ImageError(f"{state} {name}: {cause}") from error
