"""From any source to its decoded frames, within the limits."""

import os
import stat
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from io import BytesIO, IOBase
from itertools import count
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import Image

from pixelwall.core.errors import ImageError
from pixelwall.images import arrays, headers
from pixelwall.images.decoders import decoding, load_frame, open_as, pillow_allows
from pixelwall.images.formats import HEAD_BYTES, SUPPORTED, sniff
from pixelwall.images.limits import Limits

if TYPE_CHECKING:
    from torch import Tensor

type ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray | Tensor


@dataclass(frozen=True)
class Frame:
    image: Image.Image
    """Decoded, in the file's own mode. Valid until the next frame is asked for."""
    index: int
    file_pixels: int
    disposable: bool
    """Nothing else will read or overwrite these pixels, so they need not be copied."""


def decode_frames(source: ImageSource, limits: Limits) -> Generator[Frame]:
    """Every frame, beginning with the one that a viewer shows."""
    torch = sys.modules.get("torch")  # Whoever made a tensor has imported it.
    if isinstance(source, str | os.PathLike):
        with open_regular(source) as file:
            yield from _from_file(file, limits)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield from _from_file(BytesIO(source), limits)
    elif isinstance(source, Image.Image):
        with decoding(source.format or "image"):
            yield from _from_pil(source, limits)
    elif isinstance(source, np.ndarray):
        yield _only_frame(arrays.from_array(source, limits), disposable=True)
    elif isinstance(source, getattr(torch, "Tensor", ())):
        yield _only_frame(arrays.from_tensor(source, limits), disposable=True)
    else:
        raise ImageError(f"expected a path, bytes, PIL image, array or tensor, not {type(source).__name__}")


def peek_sizes(data: bytes, limits: Limits) -> list[tuple[int, int]]:
    """Each frame's width and height as stored, checked against the limits without decoding."""
    name = _format_of(file := BytesIO(data), limits)
    with decoding(name):
        return list(_survey(file, name, limits)[1].values())


def open_regular(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a file for reading. A pipe or device is refused, since it could block or never end."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise ImageError("not a regular file")
        return Path(path).open("rb")
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _only_frame(image: Image.Image, *, disposable: bool) -> Frame:
    return Frame(image, 0, image.width * image.height, disposable)


def _from_pil(image: Image.Image, limits: Limits) -> Iterator[Frame]:
    """The pixels that the caller holds, then the other frames of the file behind them.

    Those come from a second decoder, because seeking the caller's image would undo any edits to it.
    """
    if not limits.check_frame(image.size):
        raise ImageError("the image has no pixels")
    # Merely asking a GIF whether it is animated makes it seek.
    animated = image.format == "GIF" or getattr(image, "is_animated", False)
    if animated and (data := _file_behind(image, limits)):
        frames = _from_file(BytesIO(data), limits, first=image.tell())
        shown = next(frames)
        if image._im is not None:
            image.load()
            shown = replace(shown, image=image, disposable=False)
        yield shown
        yield from frames
        return
    with pillow_allows(image.width * image.height):
        image.load()
    yield _only_frame(image, disposable=False)
    if animated:
        raise ImageError(
            "the other frames of this PIL image are out of reach; "
            "pass the file's bytes, or `image.copy()` for this frame alone"
        )


def _file_behind(image: Image.Image, limits: Limits) -> bytes | None:
    for file in (getattr(image, "_fp", None), getattr(image, "fp", None)):
        if issubclass(type(file), IOBase) and file is not None and not file.closed:
            position = file.tell()
            file.seek(0)
            data = file.read(limits.bytes + 1)
            file.seek(position)
            return data
    if (name := getattr(image, "filename", "")) and Path(name).is_file():
        with open_regular(name) as file:
            return file.read(limits.bytes + 1)
    return None


def _from_file(file: IO[bytes], limits: Limits, first: int | None = None) -> Iterator[Frame]:
    name = _format_of(file, limits)
    with decoding(name):
        image, sizes = _survey(file, name, limits)
        if first is not None:
            sizes = {first: sizes[first]} | sizes
        pixels = sum(width * height for width, height in sizes.values())
        for index, size in sizes.items():
            load_frame(image, index, size)
            yield Frame(image, index, pixels, disposable=len(sizes) == 1)


def _survey(file: IO[bytes], name: str, limits: Limits) -> tuple[Image.Image, dict[int, tuple[int, int]]]:
    """The undecoded image, and its frames' sizes by index with the frame that a viewer shows first."""
    sizes = dict(enumerate(headers.gif_sizes(file, limits))) if name == "GIF" else None
    if name == "PNG":
        headers.check_png(file, limits)
    elif name == "JPEG":
        headers.check_jpeg_exif(file)
    image = open_as(name, file, limits)
    shown = image.tell()
    sizes = sizes or _frame_sizes(image, limits)
    if name == "JPEG" and (image.info.get("progressive") or len(sizes) > 1):
        headers.check_jpeg_scans(file, len(sizes))
    return image, {shown: sizes[shown]} | sizes


def _format_of(file: IO[bytes], limits: Limits) -> str:
    with decoding("file"):
        head = file.read(HEAD_BYTES)
        limits.check_bytes(file.seek(0, os.SEEK_END))
    if not head:
        raise ImageError("the file is empty")
    name = sniff(head)
    if name is None or name not in SUPPORTED:
        found = name or "not a recognised image"
        raise ImageError(f"unsupported format: {found} (supported: {', '.join(SUPPORTED)})")
    return name


def _frame_sizes(image: Image.Image, limits: Limits) -> dict[int, tuple[int, int]]:
    """The size of each frame by its index, from the headers alone."""
    sizes: dict[int, tuple[int, int]] = {}
    pixels = 0
    with pillow_allows(limits.check_frame(image.size)):
        for index in _frame_indices(image):
            sizes[index] = image.size
            pixels = limits.check_frame(image.size, frames=len(sizes), pixels_before=pixels)
            headers.check_tiff_tiles(image)
    return sizes


def _frame_indices(image: Image.Image) -> Iterator[int]:
    """Leaves `image` with the size of each frame in turn."""
    if image.format not in ("TIFF", "MPO", "HEIF"):
        # An animation's frames share one canvas, and seeking among them would decode.
        yield from range(getattr(image, "n_frames", 1))
        return
    for index in count():
        info = dict(image.info)
        try:
            image.seek(index)
        except EOFError:
            return
        except (ValueError, SyntaxError) as error:
            if str(error) not in ("No data found for frame", "not a JPEG file"):
                raise
            image.info = info  # Editors drop a camera's extra pictures, yet keep the index that lists them.
        else:
            yield index
