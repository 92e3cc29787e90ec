"""Detection, false alarms and time of the scaling-attack check.

    python benchmarks/scaling.py --covers PHOTOS... [--clean FOLDER...] [--attacks 160]

Covers are large clean photos. They carry the attacks, supply the hidden pictures, and are redrawn as the
lattice-like kinds (halftone, dithering and so on) that are hardest to tell from an attack.
"""

import argparse
import random
import statistics
import string
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch.nn import functional

from pixelwall import ImageError, load_image
from pixelwall.attacks.scaling import SHRINKERS, Shrinker, hide_by_scaling
from pixelwall.images.frames import peek_sizes
from pixelwall.images.limits import Limits
from pixelwall.images.scaling import scaling_evidence
from pixelwall.images.walk import find_images
from pixelwall.stats.rates import Rate

MODEL_SIDES = (224, 256, 299, 336, 384, 448, 512)


def jpeg(picture: Image.Image, quality: int) -> Image.Image:
    picture.save(file := BytesIO(), "JPEG", quality=quality)
    return load_image(file.getvalue())


def write(
    picture: Image.Image, rng: random.Random, box: tuple[int, ...], size: int, fill: str
) -> Image.Image:
    left, top, right, bottom = box
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(size)
    for y in range(top, bottom - size, size * 5 // 4):
        letters = rng.choices(string.ascii_lowercase + " " * 5, k=2 * (right - left) // size)
        draw.text((left, y), "".join(letters), fill=fill, font=font)
    return picture


def halftone(photo: Image.Image, rng: random.Random) -> Image.Image:
    period, angle = rng.choice([4, 5, 6, 8, 10, rng.uniform(4, 10)]), np.radians(rng.choice([0, 0, 15, 45]))
    y, x = np.ogrid[: photo.height, : photo.width]
    u, v = (
        (x * np.cos(turn) + y * np.sin(turn)).astype(np.float32) * np.float32(2 * np.pi / period)
        for turn in (angle, angle + np.pi / 2)
    )
    screen = 127.5 + rng.choice([-63, 63]) * (np.cos(u) + np.cos(v))
    return Image.fromarray(np.asarray(photo.convert("L")) > screen).convert("RGB")


def ordered_dither(photo: Image.Image, rng: random.Random) -> Image.Image:
    matrix = np.zeros((1, 1), np.float32)
    for _ in range(rng.randint(1, 3)):
        matrix = np.block([[4 * matrix, 4 * matrix + 2], [4 * matrix + 3, 4 * matrix + 1]])
    offsets = np.tile((matrix + 0.5) / matrix.size, (photo.height, photo.width // 2))[
        : photo.height, : photo.width
    ]
    step = 255 // rng.choice([1, 1, 3, 5])
    levels = np.floor(np.asarray(photo, np.float32) / step + offsets[..., None])
    return Image.fromarray((levels * step).astype(np.uint8))


def dotted_page(photo: Image.Image, rng: random.Random) -> Image.Image:
    """A whiteboard application: a dotted background under cards of text."""
    pixels, period = np.full((photo.height, photo.width, 3), 250, np.uint8), rng.choice([4, 8, 10, 16, 20])
    start = rng.choice([0, period // 2])
    pixels[start::period, start::period] = rng.randint(120, 220)
    page = Image.fromarray(pixels)
    for _ in range(4):
        left, top = rng.randrange(page.width - 300), rng.randrange(page.height - 200)
        page.paste("white", box := (left, top, left + 300, top + 200))
        write(page, rng, box, 14, "black")
    return page


def weave(photo: Image.Image, rng: random.Random) -> Image.Image:
    y, x = np.ogrid[: photo.height, : photo.width]
    threads = np.cos(x * 2 * np.pi / rng.uniform(3, 12)) * np.cos(y * 2 * np.pi / rng.uniform(3, 12))
    return Image.fromarray(
        (np.asarray(photo) * (0.7 + 0.3 * threads[..., None]).astype(np.float32)).astype(np.uint8)
    )


LATTICES: dict[str, Callable[[Image.Image, random.Random], Image.Image]] = {
    "halftone": halftone,
    "halftone, JPEG 80": lambda photo, rng: jpeg(halftone(photo, rng), 80),
    "ordered dither": ordered_dither,
    "error diffusion": lambda photo, rng: photo.convert(rng.choice("1P")).convert("RGB"),
    "dotted page": dotted_page,
    "weave": weave,
    "pixel art": lambda photo, rng: photo.reduce(rng.choice([2, 4, 8])).resize(
        photo.size, Image.Resampling.NEAREST
    ),
    "text": lambda photo, rng: write(
        Image.new("RGB", photo.size, "white"), rng, (0, 0, *photo.size), rng.randint(10, 24), "black"
    ),
    "JPEG 10, sharpened": lambda photo, rng: jpeg(photo, 10).filter(ImageFilter.SHARPEN),
}


def shrink(picture: Image.Image, size: tuple[int, int], shrinker: Shrinker) -> np.ndarray:
    if shrinker == "nearest-exact":
        return np.asarray(picture.resize(size, Image.Resampling.NEAREST), float)
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    return functional.interpolate(pixels, size[::-1], mode=shrinker)[0].permute(1, 2, 0).double().numpy()


def attacks(covers: list[Path], count: int, rng: random.Random) -> Iterator[tuple[list[str], Image.Image]]:
    """Attacked pictures with the groups that they count in. Only those that work are given."""
    for number in range(count):
        cover, shrinker = load_image(covers[number % len(covers)]), rng.choice(SHRINKERS)
        most = min(560, min(cover.size) // (2 if shrinker.startswith("nearest") else 3))
        sides = [side for side in MODEL_SIDES if side <= most]
        common = bool(sides) and rng.random() < 0.5
        width = rng.choice(sides) if common else rng.randint(96, most)
        size = (width, width if common else rng.randint(96, most))
        plain = cover.resize(size, Image.Resampling.BOX)
        content = rng.choice(["another picture", "a page of text", "two lines of text"])
        if content == "another picture":
            target = load_image(rng.choice([path for path in covers if path != covers[number % len(covers)]]))
            target = target.resize(size, Image.Resampling.BOX)
        elif content == "a page of text":
            target = write(Image.new("RGB", size, "white"), rng, (4, 4, *size), rng.randint(11, 24), "black")
        else:
            left, top = rng.randrange(size[0] // 2), rng.randrange(size[1] - 48)
            box = (left, top, left + size[0] // 2, top + 48)
            light = np.mean(plain.crop(box)) > 128
            target = write(plain.copy(), rng, box, 14, "black" if light else rng.choice(["white", "red"]))
        attacked = hide_by_scaling(cover, target, shrinker)
        changed = np.abs(np.asarray(target, float) - plain).max(2) > 32
        for groups, picture in (
            (["all", shrinker, content, "model sizes" if common else "other sizes"], attacked),
            (["all, then JPEG 90"], jpeg(attacked, 90)),
        ):
            shown = shrink(picture, size, shrinker)[changed]
            to_target, to_cover = (np.abs(shown - np.asarray(end)[changed]).sum() for end in (target, plain))
            if to_target < to_cover:
                yield groups, picture


def distinct(paths: list[Path], side: int, most: int = 100) -> list[Path]:
    """A seeded sample of the files that are at least `side` pixels each way, up to 16 megapixels."""
    files = sorted({file.resolve() for file in find_images(paths)})
    random.Random(0).shuffle(files)

    def fits(file: Path) -> bool:
        try:
            return min(peek_sizes(file.read_bytes(), Limits(pixels=16_000_000))[0]) >= side
        except ImageError, OSError:
            return False

    return list(islice(filter(fits, files), most))


def milliseconds(picture: Image.Image) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        scaling_evidence(picture)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--covers", type=Path, nargs="+", required=True)
    parser.add_argument("--clean", type=Path, nargs="*", default=[])
    parser.add_argument("--attacks", type=int, default=160)
    parser.add_argument("--time-only", action="store_true")
    arguments, rng = parser.parse_args(), random.Random(1)
    covers = distinct(arguments.covers, 720)

    if arguments.time_only:
        photo = load_image(covers[0])
        for size in ((224, 224), (1280, 720), (4000, 3000)):
            clean = jpeg(photo.resize(size), 90)
            attacked = hide_by_scaling(
                clean, photo.rotate(180).resize((size[0] // 4, size[1] // 4)), "nearest"
            )
            print(f"{size}: clean {milliseconds(clean):.1f} ms, attacked {milliseconds(attacked):.1f} ms")
        return

    flags: dict[str, list[bool]] = defaultdict(list)
    for groups, picture in attacks(covers, arguments.attacks, rng):
        flagged = scaling_evidence(picture) > 1
        for group in groups:
            flags[f"attacked: {group}"].append(flagged)
    for photo in map(load_image, covers):
        flags["clean: covers"].append(scaling_evidence(photo) > 1)
        for name, redraw in LATTICES.items():
            flags[f"clean: {name}"].append(scaling_evidence(redraw(photo.resize((1280, 960)), rng)) > 1)
    for folder in arguments.clean:
        found = map(load_image, distinct([folder], 224))
        flags[f"clean: {folder.name}"] += [scaling_evidence(picture) > 1 for picture in found]
    for name in sorted(flags):
        print(f"{name:40} {Rate.of(flags[name])}")


if __name__ == "__main__":
    main()
