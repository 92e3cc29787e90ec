"""Checks of a file's structure, made before any pixel is decoded.

They cover costs that Pillow learns too late, and broken layouts in which it finds one picture and other
decoders another.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from io import SEEK_CUR, SEEK_END
from typing import IO

from PIL import Image
from PIL.ExifTags import Base as Tag

from pixelwall.core.errors import ImageError, ImageTooLargeError
from pixelwall.images.limits import Limits

MAX_JPEG_SCANS = 500  # Encoders write about ten. However short, each costs a pass over the whole picture.
_START_OF_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_EXIF_SEGMENT = re.compile(rb"\xff\xe1(..)Exif\0\0", re.DOTALL)
_MAX_EXIF_WORK = 2**32  # Segments times their bytes: 256 full ones, where a camera writes one.
_MAX_PNG_CHUNKS = 2**18  # Enough for 512 MB in libpng's chunks of 8 kB, four times over.
_TILE_SLACK = 2**24


def gif_sizes(file: IO[bytes], limits: Limits) -> list[tuple[int, int]]:
    """The canvas of each frame. Any frame may grow it, which Pillow learns only by decoding those before."""
    file.seek(6)
    width, height, flags = struct.unpack("<HHB2x", file.read(7))
    _skip_palette(file, flags)
    sizes: list[tuple[int, int]] = []
    pixels = 0
    while (block := file.read(1)) not in (b"", b";"):
        if block == b",":
            left, top, across, down, flags = struct.unpack("<4HB", file.read(9))
            width, height = max(width, left + across), max(height, top + down)
            sizes.append((width, height))
            pixels = limits.check_frame(sizes[-1], frames=len(sizes), pixels_before=pixels)
            _skip_palette(file, flags)
        elif block == b"!":
            _check_extension(file)
        else:
            continue
        file.seek(1, SEEK_CUR)
        while length := struct.unpack("B", file.read(1))[0]:
            file.seek(length, SEEK_CUR)
    return sizes


def _skip_palette(file: IO[bytes], flags: int) -> None:
    if flags & 0x80:
        file.seek(6 << (flags & 7), SEEK_CUR)


def _check_extension(file: IO[bytes]) -> None:
    """Pillow reads past the end of an extension that is too short, over a frame that others would show."""
    start = file.read(258)
    file.seek(-len(start), SEEK_CUR)
    label, length = struct.unpack_from("BB", start)
    bare_loop = start.startswith(b"NETSCAPE2.0", 2) and start[2 + length : 3 + length] == b"\0"
    if bare_loop or (label == 0xF9 and length != 4) or (label != 0xFE and not length):
        raise _ambiguous("GIF", "an extension block has the wrong length")


def check_png(file: IO[bytes], limits: Limits) -> None:
    end, position = file.seek(0, SEEK_END), 8
    seen: Counter[bytes] = Counter()
    size, declared_frames = (0, 0), 0
    for _ in range(_MAX_PNG_CHUNKS):
        file.seek(position)
        start = file.read(24)
        length, kind = struct.unpack_from(">I4s", start) if start else (0, b"IEND")
        if kind == b"IEND":
            return
        position += length + 12
        if position > end:
            raise EOFError
        seen[kind] += 1
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"acTL") and seen[kind] > 1:
            raise _ambiguous("PNG", f"it has more than one {kind.decode()} chunk")
        if kind == b"IHDR":
            size = struct.unpack_from(">II", start, 8)
            limits.check_frame(size)
        elif kind == b"acTL":
            (declared_frames,) = struct.unpack_from(">I", start, 8)
            limits.check_frame(size, frames=declared_frames)
            if seen[b"IDAT"]:
                raise _ambiguous("PNG", "its animation is declared after its main picture")
        elif kind == b"fcTL" and seen[kind] > declared_frames:
            raise _ambiguous("PNG", "it has more frames than it declares")
        elif not seen[b"IDAT"] and (
            kind == b"fdAT" or (kind == b"fcTL" and struct.unpack_from(">II", start, 12) != size)
        ):
            raise _ambiguous("PNG", "its first frame is not its main picture")
    raise ImageTooLargeError(f"too large: a PNG of over {_MAX_PNG_CHUNKS:,} chunks")


def check_jpeg_scans(file: IO[bytes], frames: int) -> None:
    for scans, _ in enumerate(_matches(file, _START_OF_SCAN, 5), 1):
        if scans > MAX_JPEG_SCANS + frames:
            raise ImageTooLargeError(f"too large: a JPEG of over {MAX_JPEG_SCANS} scans")


def check_jpeg_exif(file: IO[bytes]) -> None:
    """Pillow joins the segments one by one, copying all those before each time."""
    size = 0
    for segments, found in enumerate(_matches(file, _EXIF_SEGMENT, 10), 1):
        size += int.from_bytes(found[1])
        if segments * size > _MAX_EXIF_WORK:
            raise ImageTooLargeError(f"too large: a JPEG with {segments:,} or more EXIF segments")


def _matches(file: IO[bytes], pattern: re.Pattern[bytes], length: int) -> Iterator[re.Match[bytes]]:
    """Anywhere in the file, for a pattern of this many bytes."""
    file.seek(0)
    tail = b""
    while chunk := file.read(2**20):
        yield from pattern.finditer(tail + chunk)
        tail = chunk[1 - length :]


def check_tiff_tiles(page: Image.Image) -> None:
    """Tiles are decoded whole, however little of them the picture covers."""
    tags = getattr(page, "tag_v2", {})
    across, down = tags.get(Tag.TileWidth) or 1, tags.get(Tag.TileLength) or 1
    width, height = tags.get(Tag.ImageWidth, 0), tags.get(Tag.ImageLength, 0)
    if (width + -width % across) * (height + -height % down) > 4 * width * height + _TILE_SLACK:
        raise ImageTooLargeError(f"too large: tiles of {across:,} x {down:,} pixels, far past the picture")


def _ambiguous(name: str, fault: str) -> ImageError:
    return ImageError(f"corrupt {name}: {fault}, so decoders disagree about what it shows")
