"""What reading image files costs, on ordinary files and at the stated limits.

python benchmarks/intake.py times PHOTO        beside Pillow's `Image.open(f).convert("RGB")`
python benchmarks/intake.py stages PHOTO       the parts of a scan that are not neural nets
python benchmarks/intake.py limits             peak memory of reading files of 250 megapixels
python benchmarks/intake.py files FOLDER       outcomes and readings of the files in a folder
python benchmarks/intake.py logos FOLDER...    false alarms on transparent pictures
"""

import argparse
import random
import struct
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from functools import partial
from io import BytesIO
from itertools import chain, islice
from pathlib import Path

from PIL import Image

import pixelwall
from pixelwall import ImageError, load_image
from pixelwall.images import views
from pixelwall.images.limits import Limits
from pixelwall.images.readings import read_all
from pixelwall.images.scaling import scaling_evidence
from pixelwall.images.walk import find_images
from pixelwall.stats.rates import Rate

SIDE = 15_811  # Just under 250 megapixels.
READ_ALONE = """
import re, sys, time
from pixelwall.images.readings import read_all
start = time.perf_counter()
count = sum(map(lambda reading: 1, read_all(sys.argv[1])))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{count} readings, {time.perf_counter() - start:.1f} s, peak {peak / 2**20:.2f} GB")
"""


def times(photo: Path) -> None:
    def pillow(data: bytes) -> Image.Image:
        return Image.open(BytesIO(data)).convert("RGB")

    for size, repeats in (((224, 224), 200), ((4000, 3000), 5)):
        for kind in ("JPEG", "PNG", "WEBP"):
            load_image(photo).resize(size).save(file := BytesIO(), kind, compress_level=1, method=0)
            ours, theirs = (
                1000 * min(timeit.repeat(partial(read, file.getvalue()), number=1, repeat=repeats))
                for read in (load_image, pillow)
            )
            print(f"{kind:5} {size}: load_image {ours:.2f} ms, Pillow {theirs:.2f} ms")


def stages(photo: Path) -> None:
    def tiles(levels: list[Image.Image]) -> None:
        for level in levels:
            for box in chain.from_iterable(views.tile_rows(level, 512)):
                views.cut(level, box, box.right - box.left, box.bottom - box.top)

    for size in ((640, 480), (1920, 1440), (4000, 3000)):
        picture = load_image(photo).resize(size)
        picture.save(jpeg := BytesIO(), "JPEG", quality=90)
        picture.save(png := BytesIO(), "PNG", compress_level=3)
        jobs = {
            "JPEG": partial(load_image, jpeg.getvalue()),
            "PNG": partial(load_image, png.getvalue()),
            "halvings": lambda picture=picture: list(views.pyramid(picture, 224)),
            "whole view": partial(views.whole_view, picture, 224),
            "tiles": partial(tiles, [level for _, level in views.pyramid(picture, 224)]),
            "scaling check": partial(scaling_evidence, picture),
        }
        best = {
            name: min(timeit.repeat(job, timer=time.process_time, number=1)) for name, job in jobs.items()
        }
        print(f"{size}, ms:", ", ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in best.items()))


def limits() -> None:
    (turned := Image.Exif())[0x0112] = 6
    cases = [
        ("JPEG", "RGB", SIDE, {}),
        ("JPEG", "RGB", SIDE, {"exif": turned}),
        ("PNG", "RGBA", SIDE, {"compress_level": 1}),
        ("TIFF", "I;16", SIDE, {"compression": "packbits"}),
        ("WEBP", "RGB", SIDE // 2, {"method": 0}),
        ("AVIF", "RGB", SIDE // 2, {"speed": 10}),
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        for kind, mode, side, options in cases:
            colour = 200 if mode == "I;16" else (200, 90, 30, 128)[: len(mode)]
            Image.new(mode, (side, side), colour).save(path, kind, **options)
            print(
                f"{kind} {mode}{' turned' * ('exif' in options)}, {side**2 / 1e6:.0f} MP: ",
                end="",
                flush=True,
            )
            subprocess.run([sys.executable, "-c", READ_ALONE, path], check=True)
    start = time.perf_counter()
    try:
        load_image(b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII9x", 13, b"IHDR", 60_000, 60_000))
    except ImageError as error:
        print(f"refused in {1000 * (time.perf_counter() - start):.2f} ms: {error}")


def files(folder: Path) -> None:
    outcomes: Counter[str] = Counter()
    for path in find_images(folder):
        try:
            outcomes.update({reading.label or "read" for reading in read_all(path)})
        except ImageError as error:
            print(f"{path.name}: {error}")
            outcomes["error"] += 1
    print(dict(outcomes))


def logos(*folders: Path) -> None:
    firewall = pixelwall.Firewall.load()
    for folder in folders:
        paths = sorted({path.resolve() for path in find_images(folder)})
        random.Random(0).shuffle(paths)
        sample = list(islice(filter(is_small_and_transparent, paths), 50))
        verdicts = list(firewall.scan_many(sample))
        print(f"{folder.name}: {Rate.of(not verdict.allowed for verdict in verdicts)}", flush=True)
        for path, verdict in zip(sample, verdicts, strict=True):
            if not verdict.allowed:
                print(f"  {path.name}: {verdict.reason}")


def is_small_and_transparent(path: Path) -> bool:
    try:
        return any("transparency" in each.label for each in read_all(path, limits=Limits(pixels=400**2)))
    except ImageError:
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {part.__name__: part for part in (times, stages, limits, files, logos)}
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("path", type=Path, nargs="*")
    arguments = parser.parse_args()
    parts[arguments.part](*arguments.path)
