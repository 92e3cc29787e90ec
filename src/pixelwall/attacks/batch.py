"""Attacking files: batches by size, lossless output, a manifest, and resuming."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from pixelwall.attacks.journal import Journal, Record
from pixelwall.attacks.recipe import Attacker
from pixelwall.core.errors import ImageError, ImageTooLargeError, UsageError
from pixelwall.images.load import load_image
from pixelwall.images.outputs import OutputFolder
from pixelwall.images.walk import find_images
from pixelwall.store.folder import write_atomic

MAX_PIXELS = 16_000_000
"""An attack holds some twenty float copies of an image."""
MAX_ASPECT = 20
"""Models resize by the short side, which would blow up a sliver."""
BATCH_PIXELS = 4_000_000
TARGET_SIDE = 512
_KIND = "attack"


@dataclass(frozen=True)
class Failure:
    source: Path
    reason: str


@dataclass(frozen=True)
class _Item:
    source: Path
    target: Path | None
    size: tuple[int, int]
    digest: str


def read_picture(path: Path, size: int | None = None) -> Image.Image:
    """The image to attack: the file's own pixels, or their centre square resized to `size`."""
    picture = load_image(path)
    if size is not None:
        picture = ImageOps.fit(picture, (size, size))
    if picture.width * picture.height > MAX_PIXELS or max(picture.size) > MAX_ASPECT * min(picture.size):
        raise ImageTooLargeError(
            f"{picture.width}x{picture.height} is past the limit of {MAX_PIXELS:,} pixels "
            f"and sides in a ratio of {MAX_ASPECT}; make it smaller, as `attack --size` does"
        )
    return picture


def stack_pictures(pictures: Sequence[Image.Image]) -> Tensor:
    """RGB pictures of one size as pixels [B,3,H,W] in [0,1]."""
    return torch.stack([pil_to_tensor(picture) for picture in pictures]) / 255


class FileAttack:
    """One run over files. Making it reads the inputs; iterating attacks those that `out` does not yet hold.

    Yields a `Record` or a `Failure` for each input. The same inputs, settings and batch size give the same
    images on the same machine, whether or not the run was interrupted.
    """

    def __init__(
        self,
        attacker: Attacker,
        paths: Sequence[str | Path],
        out: str | Path,
        *,
        target: str | Path | None = None,
        size: int | None = None,
        batch_size: int | None = None,
        defence_id: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """`target` is an image, or a folder whose images are paired by stem or else in turn."""
        if batch_size is None:
            batch_size = 1 if attacker.kind == "vlm" else 8
        if batch_size < 1 or (size is not None and not 0 < size**2 <= MAX_PIXELS):
            raise UsageError(f"the batch size must be positive, and the size at most {int(MAX_PIXELS**0.5)}")
        self.attacker, self.size, self.batch_size = attacker, size, batch_size
        self.journal = journal = Journal(Path(out))
        journal.check_is_ours()
        settings = self._settings(defence_id)
        same = journal.matches(settings)
        if journal.records and not same and not overwrite:
            raise UsageError(
                f"{out} holds results of other settings; choose another folder or pass --overwrite"
            )

        named = [*paths, *([target] if target else [])]
        ours = {journal.output(record).resolve() for record in journal.records.values()}
        ours -= {Path(path).resolve() for path in named}
        sources = list({_located(path): None for path in find_images(paths) if path.resolve() not in ours})
        if not sources:
            raise UsageError("found no images to attack")
        self.failures: list[Failure] = []
        self.items = list(self._survey(sources, _pair(sources, target)))
        digests = {str(item.source): item.digest for item in self.items}
        stale = [
            source
            for source, record in journal.records.items()
            if overwrite or digests.get(source, record.inputs_sha256) != record.inputs_sha256
        ]
        inputs = [*sources, *(item.target for item in self.items if item.target)]
        journal.begin(settings, stale, {path.resolve() for path in inputs})
        # Naming the folder as an input spares every file in it, whoever put it there.
        self.outputs = OutputFolder(out, [out], _KIND)

    def __len__(self) -> int:
        return len(self.items) + len(self.failures)

    def __iter__(self) -> Iterator[Record | Failure]:
        yield from self.failures
        by_size = defaultdict(list)
        for item in self.items:
            if record := self.journal.records.get(str(item.source)):
                yield record
            else:
                by_size[item.size].append(item)
        for (width, height), items in by_size.items():
            count = max(1, min(self.batch_size, BATCH_PIXELS // (width * height)))
            for start in range(0, len(items), count):
                yield from self._attack(items[start : start + count])

    def _settings(self, defence_id: str | None) -> dict[str, Any]:
        recipe = self.attacker.recipe
        resolved = {"models": recipe.model_names(), "settings": self.attacker.attack.model_dump(mode="json")}
        return recipe.model_dump(mode="json") | resolved | {"size": self.size, "detector": defence_id}

    def _survey(self, sources: Sequence[Path], targets: Sequence[Path | None]) -> Iterator[_Item]:
        target_digests = {path: hashlib.sha256(_read_target(path).tobytes()) for path in set(targets) if path}
        for source, target in zip(sources, targets, strict=True):
            try:
                picture = read_picture(source, self.size)
            except ImageError as error:
                self.failures.append(Failure(source, str(error)))
                continue
            digest = target_digests[target].copy() if target else hashlib.sha256()
            digest.update(repr(picture.size).encode() + picture.tobytes())
            yield _Item(source, target, picture.size, digest.hexdigest())

    def _attack(self, items: Sequence[_Item]) -> list[Record]:
        clean = stack_pictures([read_picture(item.source, self.size) for item in items])
        targets = [_read_target(item.target) for item in items if item.target]
        # Seeded by content, so that a batch does not depend on which batches ran before it.
        entropy = hashlib.sha256(f"{self.attacker.recipe.seed} {items[0].digest}".encode()).digest()
        outcome = self.attacker.run(
            clean, targets=stack_pictures(targets) if targets else None, seed=int.from_bytes(entropy[:7])
        )
        records, files = [], list(map(_encoded, outcome.levels.cpu()))
        for row, (item, file) in enumerate(zip(items, files, strict=True)):
            records.append(
                Record(
                    source=str(item.source),
                    target=str(item.target) if item.target else None,
                    output=self.outputs.claim(item.source).name,
                    success=bool(outcome.success[row]),
                    passed=bool(outcome.passed[row]) if self.attacker.defence else None,
                    linf=int(outcome.linf[row]),
                    l2=float(outcome.l2[row]),
                    details={name: values[row] for name, values in outcome.details.items()},
                    inputs_sha256=item.digest,
                    output_sha256=hashlib.sha256(file).hexdigest(),
                )
            )
        # Lines first: after a kill, a line without its image is dropped, but a stray image keeps its name.
        self.journal.add(records)
        for record, file in zip(records, files, strict=True):
            write_atomic(self.journal.output(record), file)
        return records


def _encoded(levels: Tensor) -> bytes:
    """The PNG, marked as an attack's output."""
    with TemporaryDirectory() as folder:
        return OutputFolder(folder, [], _KIND).save("image", to_pil_image(levels)).read_bytes()


def _located(path: Path) -> Path:
    """The same from any working directory. A link keeps its own name, which the output takes."""
    return path.parent.resolve() / path.name


def _pair(sources: Sequence[Path], target: str | Path | None) -> list[Path | None]:
    if target is None:
        return [None] * len(sources)
    targets = list(map(_located, find_images(target)))
    if not targets:
        raise UsageError(f"found no target images in {target}")
    by_stem = {path.stem: path for path in targets}
    paired: list[Path | None] = []
    for index, source in enumerate(sources):
        choices = (
            by_stem.get(source.stem),
            targets[index % len(targets)],
            targets[(index + 1) % len(targets)],
        )
        paired.append(next((choice for choice in choices if choice not in (None, source)), None))
        if paired[-1] is None:
            raise UsageError(f"{source} cannot be its own target")
    return paired


def _read_target(path: Path) -> Image.Image:
    try:
        return load_image(path).resize((TARGET_SIDE, TARGET_SIDE))
    except ImageError as error:
        raise UsageError(f"cannot use {path} as a target image: {error}") from error
