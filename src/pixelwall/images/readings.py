"""Every picture that a model could be shown, given one file."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from PIL import Image

from pixelwall.images.decoders import decoding
from pixelwall.images.frames import Frame, ImageSource, decode_frames
from pixelwall.images.limits import DEFAULT_LIMITS, Limits
from pixelwall.images.render import orientation, render, rules_for, strips


@dataclass(frozen=True)
class Reading:
    picture: Image.Image
    """Upright 8-bit RGB with no metadata."""
    frame: int
    """Counted from 0."""
    label: str
    """Empty for the canonical reading, else a few words such as "colour under transparency"."""
    file_pixels: int
    """The pixel total over all frames."""
    canonical: bool


def read_all(source: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> Generator[Reading]:
    """For each frame, the canonical reading and then any different one that a common decoder would give.

    The first item is `load_image`'s picture, and no picture comes twice. Frames are decoded as they are
    asked for, so `ImageError` can come at any step, and an input is sound only once all are read.
    """
    seen: set[bytes] = set()
    with closing(decode_frames(source, limits)) as frames:
        for frame in frames:
            with decoding("image"):
                yield from _readings(frame, seen)


def _readings(frame: Frame, seen: set[bytes]) -> Iterator[Reading]:
    image, rules = frame.image, rules_for(frame.image)
    if len(rules) == 1 and frame.disposable and image.mode == "RGB" and orientation(image) == 1:
        picture = image._new(image.im)  # Shares the pixels; a copy would double peak memory.
        picture.info = {}
        yield Reading(picture, frame.index, "", frame.file_pixels, canonical=True)
        return
    only = len(rules) == 1 and frame.file_pixels == image.width * image.height
    for label, rule in rules.items():
        picture = render(image, rule)
        digest = b"" if only else _digest(picture)
        if digest not in seen:
            seen.add(digest)
            yield Reading(picture, frame.index, label, frame.file_pixels, canonical=not label)
        del picture  # Before the next one is allocated.


def _digest(picture: Image.Image) -> bytes:
    digest = hashlib.sha256(repr(picture.size).encode())
    for _, strip in strips(picture):
        digest.update(strip.tobytes())
    return digest.digest()
