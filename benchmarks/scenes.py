"""Test scenes shared by the detection and speed benchmarks."""

import io
from pathlib import Path

from numpy.random import Generator
from PIL import Image

from pixelwall import load_image
from pixelwall.images.manifest import ManifestRow, read_manifest

TWELVE_MEGAPIXELS = (4000, 3000)


def rows_of(data: Path, use: str) -> list[ManifestRow]:
    return [row for row in read_manifest(data / "manifest.csv") if row.use == use]


def saved(picture: Image.Image, format: str, quality: int) -> bytes:
    file = io.BytesIO()
    picture.save(file, format, quality=quality)
    return file.getvalue()


def pasted(picture: Image.Image, background: Image.Image, rng: Generator) -> Image.Image:
    """At a random offset, wholly inside."""
    scene = background.copy()
    left, top = (
        int(rng.integers(outer - inner + 1)) for outer, inner in zip(scene.size, picture.size, strict=True)
    )
    scene.paste(picture, (left, top), picture if picture.mode == "RGBA" else None)
    return scene


def big_photos(paths: list[Path]) -> list[Image.Image]:
    """Those photos that have 12 megapixels of their own, cut to exactly that. None is enlarged."""
    photos = (load_image(path) for path in paths)
    width, height = TWELVE_MEGAPIXELS
    large = [photo for photo in photos if photo.width >= width and photo.height >= height]
    return [photo.crop((0, 0, width, height)) for photo in large]
