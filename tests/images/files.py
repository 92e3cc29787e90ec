"""Image files built for tests, including ones that no encoder would write."""

import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encode(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def animation(frames, kind, **options):
    first, *rest = (Image.fromarray(frame) for frame in frames)
    return encode(first, kind, save_all=True, append_images=rest, **options)


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, *chunks, depth=8, colour=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + chunk(b"IEND")


def rows(*lines):
    """The body of an IDAT chunk."""
    return zlib.compress(b"".join(b"\0" + bytes(line) for line in lines))
