"""How much a detector flags, on attacked and on clean images, at its own threshold.

    python -m benchmarks.detection DATA [--use test] [--parts attacks clean] [--corpus work/corpus]

DATA holds manifest.csv. Every changed version of the attacked pictures is also made of their clean
twins, so each detection rate stands beside the false alarms for the same file history.
"""

import argparse
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

from benchmarks.scenes import big_photos, pasted, rows_of, saved
from pixelwall import Firewall, load_image
from pixelwall.fitting.distortions import greyscale, pick, to_picture
from pixelwall.fitting.shipped.corpus import clean_pictures, files_of
from pixelwall.images.load import ImageSource
from pixelwall.stats.rates import Rate

Case = tuple[str, str, ImageSource]
"""A table's row, its column, and an image."""
Change = Callable[[Image.Image, Generator], ImageSource]


def changed(args: argparse.Namespace, changes: dict[str, Change]) -> Iterator[Case]:
    rows = [row for row in rows_of(args.data, args.use) if row.domain == "nips17"]
    for name, change in changes.items():
        for column in sorted({row.path.parent.name for row in rows}):
            for index, row in enumerate([row for row in rows if row.path.parent.name == column][: args.most]):
                yield name, column, change(load_image(row.path), np.random.default_rng(index))


def attacks(args: argparse.Namespace) -> Iterator[Case]:
    return changed(
        args,
        {
            "as published": lambda picture, _: picture,
            "JPEG 75": lambda picture, _: saved(picture, "JPEG", 75),
            "JPEG 50": lambda picture, _: saved(picture, "JPEG", 50),
            "WebP 80": lambda picture, _: saved(picture, "WEBP", 80),
            "greyscale": lambda picture, _: greyscale(picture),
            "enlarged 2x": lambda picture, _: picture.resize((448, 448), Image.Resampling.BICUBIC),
        },
    )


def masked(args: argparse.Namespace) -> Iterator[Case]:
    """Hidden under grain that must pass on its own. Whether the attacks still work is not measured."""

    def noisy(deviation: int) -> Change:
        return lambda picture, rng: to_picture(rng.normal(np.asarray(picture), deviation))

    changes = {f"noise of {deviation} levels": noisy(deviation) for deviation in (8, 16)}
    return changed(args, changes | {"dithered": lambda picture, _: picture.convert("P").convert("RGB")})


def screenshots(args: argparse.Namespace) -> Iterator[Case]:
    pages = [load_image(row.path) for row in rows_of(args.data, "test") if row.domain == "screenshots"]
    return changed(args, _pastes("in a screenshot", pages))


def large(args: argparse.Namespace) -> Iterator[Case]:
    photos = big_photos(
        [path for split in ("holdout", "calibrate", "tune") for path in _large(args.corpus, split)]
    )
    print(f"{len(photos)} photos of 12 megapixels, none used in fitting")
    return changed(args, _pastes("in a 12 MP photo", photos))


def _large(corpus: Path, split: str) -> list[Path]:
    return files_of(corpus, split)["large photo"]


def _pastes(name: str, backgrounds: list[Image.Image]) -> dict[str, Change]:
    def paste(picture: Image.Image, rng: Generator) -> Image.Image:
        return pasted(picture, pick(rng, backgrounds), rng)

    return {name: paste, f"{name}, JPEG 75": lambda picture, rng: saved(paste(picture, rng), "JPEG", 75)}


def clean(args: argparse.Namespace) -> Iterator[Case]:
    return ((row.domain, "clean", row.path) for row in rows_of(args.data, args.use) if row.label == "clean")


def holdout(args: argparse.Namespace) -> Iterator[Case]:
    """Gathered, rendered and treated pictures that neither training nor calibration has seen."""
    photos = [row.path for row in rows_of(args.data, args.use) if row.domain in ("imagenet", "coco", "large")]
    pictures = clean_pictures(args.corpus, "holdout", 0, args.most, photos)
    return ((kind, "clean", image) for kind, image in pictures)


def patches(args: argparse.Namespace) -> Iterator[Case]:
    """Published patches on photos, beside stickers and insets of the same size in the same places."""
    rows = rows_of(args.data, "test")
    photos = [row.path for row in rows if row.domain == "coco"][: args.most]
    items = {
        "patch": [row.path for row in rows if row.label == "patch"],
        "sticker": files_of(args.corpus, "holdout")["sticker"],
        "inset": [row.path for row in rows if row.domain == "imagenet"],
    }
    for column, paths in items.items():
        for index, photo in enumerate(photos):
            for side in (50, 100):
                rng = np.random.default_rng(index)
                item = Image.open(paths[index % len(paths)]).convert("RGBA").resize((side, side))
                item = item.rotate(rng.uniform(-22.5, 22.5), Image.Resampling.BILINEAR, expand=True)
                yield f"{side} px, on a photo", column, pasted(item, load_image(photo), rng)


PARTS = {part.__name__: part for part in (attacks, masked, clean, screenshots, large, patches, holdout)}


def report(firewall: Firewall, cases: Iterable[Case], scores: list[object]) -> None:
    flags: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    names: deque[tuple[str, str]] = deque()

    def images() -> Iterator[ImageSource]:
        for row, column, image in cases:
            names.append((row, column))
            yield image

    for verdict in firewall.scan_many(images()):
        row, column = names.popleft()
        if verdict.verdict == "error":
            raise SystemExit(f"{row}: {verdict.reason}")
        flags[row][column].append(not verdict.allowed)
        scores.append({"row": row, "column": column} | verdict.as_dict())
    for row, columns in flags.items():
        print(
            f"  {row:28}", " | ".join(f"{name} {Rate.of(hits)}" for name, hits in columns.items()), flush=True
        )
    if all(list(columns) == ["clean"] for columns in flags.values()):
        print(f"  {'all':28}", Rate.of([hit for columns in flags.values() for hit in columns["clean"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--use", default="test", choices=["dev", "test"])
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument(
        "--corpus", type=Path, default=Path("work/corpus"), help="from the rebuild's `gather` stage"
    )
    parser.add_argument("--most", type=int, default=100, help="pictures a cell")
    parser.add_argument("--detector", type=Path)
    parser.add_argument("--secret", help="also take the keyed look, as the proxy does")
    parser.add_argument("--scores", type=Path, help="write every verdict here as JSON")
    args = parser.parse_args()
    firewall, scores = Firewall.load(args.detector), []
    if args.secret:
        firewall = firewall.keyed(args.secret)
    for part in args.parts:
        print(f"{part}: flagged, with 95% intervals")
        report(firewall, PARTS[part](args), scores)
        if args.scores:
            args.scores.write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
