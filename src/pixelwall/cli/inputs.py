"""Gathering the images that a command learns from."""

import hashlib
from pathlib import Path

from pixelwall.cli.terminal import note, track
from pixelwall.core.errors import ImageError, UsageError


def distinct_images(paths: list[Path]) -> list[Path]:
    """The image files, less exact copies: those are no further evidence, and would narrow an interval."""
    from pixelwall.images.frames import open_regular
    from pixelwall.images.walk import find_images

    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"{str(missing[0])!r} does not exist")
    files: dict[bytes, Path] = {}
    copies = 0
    for path in track(find_images(paths), "Listing"):
        try:
            with open_regular(path) as file:
                digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        except ImageError as error:
            note(f"left out {path}: {error}")
        else:
            copies += files.setdefault(digest, path) is not path
    if copies:
        note(f"left out {copies:,} exact copies")
    return list(files.values())
