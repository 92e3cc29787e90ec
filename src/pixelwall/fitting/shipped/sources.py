"""Clean pictures gathered from Debian 12 packages. Each package's copyright file credits its authors."""

import io
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from pixelwall.core.errors import UsageError
from pixelwall.store.folder import atomic_folder

_PICTURE = r"\.(jpe?g|png|webp)$"


@dataclass(frozen=True)
class Source:
    package: str
    kind: str
    pattern: str = _PICTURE
    """Finds paths in the package. Of files whose group `picture` is equal, the largest is kept."""
    most: int = 1000
    fit_only: bool = False
    """The same scenes recur under other names, so it cannot be split by picture."""


SOURCES = (
    Source("lomiri-wallpapers-16.04", "large photo"),
    Source("lomiri-wallpapers-20.04", "large photo"),
    Source("mate-backgrounds", "large photo", r"nature/.*\.jpg$"),
    Source("ukui-wallpapers", "wallpaper"),
    Source("plasma-workspace-wallpapers", "wallpaper", r"wallpapers/(?P<picture>\w+)/contents/images/"),
    Source("gnome-backgrounds", "wallpaper", r"-l\.webp$"),
    Source("mate-backgrounds", "painting", r"Elephants_3840x2160\.jpg$"),
    Source("palapeli-data", "photo", r"collection/.*\.jpg$"),
    Source("tuxpaint-data", "photo", r"templates/.*\.jpg$"),
    Source("gcompris-qt-data", "photo", r"/(categorization|erase|clickgame|explore_\w+)\.rcc$"),
    Source("gcompris-qt-data", "painting", r"/details\.rcc$"),
    Source(
        "stellarium-data",
        "painting",
        r"skycultures/(greek_leiden|egyptian_dend|indian|sami).*" + _PICTURE,
        120,
    ),
    *(
        Source(
            f"wesnoth-1.16-{part}",
            "painting",
            r"/(story|portraits)/(\w+/)?(?P<picture>[a-z]+)[^/]*" + _PICTURE,
        )
        for part in ("data", "httt", "low", "trow", "tsg", "utbs")
    ),
    Source("stellarium-data", "astronomy", r"nebulae/default/.*\.png$", 250),
    Source("stellarium-data", "photo", r"landscapes/.*\.png$", 45, fit_only=True),
    Source("marble-qt-data", "map", r"maps/.*\.jpg$", 60, fit_only=True),
    Source(
        "supertuxkart-data",
        "texture",
        r"data/(?!gui|skins).*/(?P<picture>[a-zA-Z_]+?)(_?[a-dA-D\d]+)?\.(jpg|png)$",
        900,
    ),
    Source("mypaint-data-extras", "texture"),
    Source("megaglest-data", "texture", r"tilesets/.*" + _PICTURE, fit_only=True),
    Source("debian-handbook", "screenshot", r"en-US/images/.*\.png$"),
    Source(
        "gimp-help-en",
        "screenshot",
        r"images/(dialogs|menus|preferences|toolbox)/.*\.png$",
        200,
        fit_only=True,
    ),
    Source("gimp-help-en", "filtered photo", r"images/.*\.jpg$", 300, fit_only=True),
    Source("opencv-doc", "photo", r"examples/data/(?!left\d|right\d).*" + _PICTURE, fit_only=True),
    Source("opencv-doc", "figure", r"opencv4/html/.*\.jpg$", 250, fit_only=True),
    Source("openclipart-png", "sticker", r"/(?P<picture>[a-z]+)[^/]*\.png$", 600),
    Source("tuxpaint-stamps-default", "sticker", r"/(?P<picture>[a-z]+)[^/]*\.png$", 300),
)


class Found(NamedTuple):
    name: str
    """Equal for files that show the same picture."""
    data: bytes


def fetch(package: str, folder: Path) -> Path:
    """Downloads and unpacks a package, without installing it."""
    if not (folder / package).exists():
        with atomic_folder(folder / package) as staged:
            try:
                subprocess.run(["apt-get", "download", "-qq", package], cwd=staged, check=True)
                for archive in list(staged.glob("*.deb")):
                    subprocess.run(["dpkg-deb", "--extract", archive, staged], check=True)
                    archive.unlink()
            except (OSError, subprocess.CalledProcessError) as error:
                raise UsageError(
                    f"cannot fetch {package}: this step needs Debian 12 and `apt-get update`"
                ) from error
    return folder / package


def find(source: Source, root: Path) -> list[Found]:
    """The source's pictures that are large enough to use."""
    largest: dict[str, bytes] = {}
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root).as_posix()
        match = re.search(source.pattern, relative)
        if match and path.is_file() and not path.is_symlink() and not _is_shading_map(path):
            for index, data in enumerate(_pictures_in(path)):
                name = f"{source.package}/{match.groupdict().get('picture') or relative}/{index}"
                if _usable(data, 64 if source.kind == "sticker" else 200):
                    largest[name] = max(largest.get(name, b""), data, key=len)
    return [Found(*item) for item in largest.items()]


def _is_shading_map(path: Path) -> bool:
    return bool(re.search(r"(normal|gloss|_nm|mask|spec)", path.stem, re.IGNORECASE))


def _pictures_in(path: Path) -> Iterator[bytes]:
    data = path.read_bytes()
    if path.suffix != ".rcc":
        yield data
        return
    # A Qt resource archive holds its WebP files uncompressed, each with its length in its header.
    for match in re.finditer(rb"RIFF(....)WEBP", data, re.DOTALL):
        yield data[match.start() : match.start() + 8 + int.from_bytes(match[1], "little")]


def _usable(data: bytes, least_side: int) -> bool:
    try:
        size = Image.open(io.BytesIO(data)).size
    except (OSError, Image.DecompressionBombError):
        return False
    return min(size) >= least_side and size[0] * size[1] <= 30e6
