"""Limit checks that Pillow would make too late, or not at all."""

import re
import struct
from io import SEEK_CUR
from typing import IO

from pixelwall.core.errors import ImageTooLargeError
from pixelwall.images.limits import Limits

MAX_JPEG_SCANS = (
    500  # Encoders write about ten. Each costs a pass over the whole picture, however short it is.
)
_START_OF_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_MAX_PNG_HEADER_CHUNKS = 10_000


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
        elif block != b"!":
            continue
        file.seek(1, SEEK_CUR)
        while (length := file.read(1)) not in (b"", b"\0"):
            file.seek(length[0], SEEK_CUR)
    return sizes


def _skip_palette(file: IO[bytes], flags: int) -> None:
    if flags & 0x80:
        file.seek(6 << (flags & 7), SEEK_CUR)


def check_png_size(file: IO[bytes], limits: Limits) -> None:
    """Pillow fills the canvas of an animated PNG while it opens the file, and obeys the last of several headers."""
    file.seek(8)
    for _ in range(_MAX_PNG_HEADER_CHUNKS):
        length, kind = struct.unpack(">I4s", file.read(8))
        end = file.tell() + length + 4
        if kind in (b"IDAT", b"fdAT", b"IEND"):
            return
        if kind == b"IHDR":
            limits.check_frame(struct.unpack(">II", file.read(8)))
        file.seek(end)
    raise ImageTooLargeError(f"too large: over {_MAX_PNG_HEADER_CHUNKS:,} chunks before the picture")


def check_jpeg_scans(file: IO[bytes], frames: int) -> None:
    file.seek(0)
    scans, tail = 0, b""
    while chunk := file.read(2**20):
        scans += len(_START_OF_SCAN.findall(tail + chunk))
        tail = chunk[-4:]
        if scans > MAX_JPEG_SCANS + frames:
            raise ImageTooLargeError(f"too large: a JPEG of over {MAX_JPEG_SCANS} scans")
