"""A folder or manifest, split by picture into `fit`, `calibrate` and `test`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, Self
from unicodedata import normalize

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.evaluation.cache import digest, is_entry
from pixelwall.evaluation.samples import Images, Sample
from pixelwall.images.manifest import ManifestRow, read_manifest
from pixelwall.images.walk import find_images

Split = Literal["fit", "calibrate", "test"]
SPLITS: tuple[Split, ...] = ("test", "fit", "calibrate")
DEFAULT_SIDE = 224
_CLEAN = ("", "clean", "benign")


class DataSpec(Settings):
    folder: str | None = None
    manifest: str | None = None
    domain: str | None = None
    """Keeps the manifest's rows of this domain."""
    attacked: dict[str, str] = Field(default_factory=dict)
    """Folders of ready-made attacked images, by the name that studies use for them."""
    targets: str | None = None
    """The data set that transfer attacks take their targets from. By default, this one."""
    size: int | None = Field(default=None, ge=16, le=4000)
    """The side that clean images are cropped and resized to: 224, or their own beside ready-made attacks."""
    classes: Literal["name-prefix", "folder", "label"] | None = None
    """Where an image's class number stands. Without it, a classifier's answer on the clean image is right."""
    fit_on: tuple[str, ...] = ("train", "dev")
    test_on: tuple[str, ...] = ("test",)
    """Values of the manifest's `use`. If no row has one, test pictures are drawn from the others."""
    fit: NonNegativeInt | None = None
    calibrate: NonNegativeInt | None = None
    test: PositiveInt | None = None
    """Numbers of pictures. The splits without one share what is left."""
    fit_attacked: PositiveInt = 100
    """The most pictures of `fit` that each attack is run on."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.folder is None) == (self.manifest is None):
            raise ValueError("needs either `folder` or `manifest`")
        if self.folder is not None and (self.domain or self.classes == "label"):
            raise ValueError('`domain` and `classes = "label"` need a manifest')
        if {use.lower() for use in self.fit_on} & {use.lower() for use in self.test_on}:
            raise ValueError("`fit_on` and `test_on` must not share a value")
        return self


class DataSet:
    def __init__(
        self, name: str, spec: DataSpec, root: Path, seed: int, other: Callable[[str], DataSet], skip: Path
    ) -> None:
        """Files under `skip`, the evaluation's own cache, or in another's are never taken for data."""
        self.name, self.spec, self._seed, self._other = name, spec, seed, other
        self._clean_rows, self._attacked_rows = _rows(name, spec, root, skip)
        self._side = spec.size or (None if self._attacked_rows else DEFAULT_SIDE)

    @property
    def ready_made(self) -> tuple[str, ...]:
        return tuple(self._attacked_rows)

    def clean(self, split: Split) -> Images:
        return self._needed(self._targeted[split], f"clean images in its `{split}` split")

    def attacked(self, attack: str, split: Split) -> Images:
        """Ready-made attacked images. They are never resized, which would blunt them."""
        twins = {sample.picture: sample for sample in reversed(self._targeted[split])}
        rows, known = self._attacked_rows[attack], {row.picture for row in self._clean_rows}
        alone = [row for each in self._attacked_rows.values() for row in each if row.picture not in known]
        tested, rest = self._by_use(alone)
        if not tested:
            tested, rest = rest[: (len(rest) + 1) // 2], rest[(len(rest) + 1) // 2 :]
        wanted = twins.keys() | set(tested if split == "test" else rest)
        samples = []
        for row in sorted(rows, key=lambda row: digest(self._seed, row.picture)):
            if row.picture in wanted:
                twin = twins.get(row.picture)
                label, target = (twin.label, twin.target) if twin else (None, None)
                if twin and target and not (self.spec.targets and target.path.stem == twin.path.stem):
                    target = None  # One handed out in turn is not what this attack was aimed at.
                samples.append(
                    Sample(path=row.path, picture=row.picture, label=label, twin=twin, target=target)
                )
        if self._side and (odd := [each for each in samples if each.size != (self._side, self._side)]):
            raise UsageError(
                f"{odd[0].path} is not {self._side} px square; remove `size` from data.{self.name}"
            )
        kept = samples[: self.spec.fit_attacked] if split == "fit" else samples
        return self._needed(Images(kept), f"images of {attack!r} in its `{split}` split")

    @cached_property
    def splits(self) -> dict[Split, Images]:
        """Clean images. Copies of one file count once."""
        rows = defaultdict(list)
        for row in self._clean_rows:
            rows[row.picture].append(row)
        seen: set[str] = set()

        def distinct(pictures: Sequence[str]) -> Iterator[Sample]:
            for row in (row for picture in pictures for row in rows[picture]):
                sample = Sample(path=row.path, picture=row.picture, side=self._side, label=self._class(row))
                if sample.digest not in seen:
                    seen.add(sample.digest)
                    yield sample

        return {split: Images(distinct(pictures)) for split, pictures in self._pictures().items()}

    @cached_property
    def learned_from(self) -> str:
        """Identifies every file that a defence fitted here can see."""
        pictures = {sample.picture for sample in self.splits["test"]}
        ready = (row for rows in self._attacked_rows.values() for row in rows if row.picture not in pictures)
        files = [Sample(path=row.path, picture=row.picture).digest for row in ready]
        known = [*self._targeted["fit"], *self._targeted["calibrate"]]
        details = [(each.digest, each.label, each.target and each.target.digest) for each in known]
        return digest(details, files, self.spec.fit_attacked, len(self.splits["fit"]))

    def _pictures(self) -> dict[Split, list[str]]:
        tested, pool = self._by_use(self._clean_rows)
        counts: dict[Split, int | None] = {split: getattr(self.spec, split) for split in SPLITS}
        chosen: dict[Split, list[str]] = {}
        marked = {row.picture for rows in self._attacked_rows.values() for row in rows}
        if tested:
            count = self._share({"test": counts.pop("test")}, len(tested))["test"]
            chosen["test"] = sorted(tested, key=lambda picture: picture not in marked)[:count]
        sizes = self._share(counts, len(pool))
        # Pictures with a ready-made attack are wasted on calibration, so `test` and `fit` divide them first.
        paired = [picture for picture in pool if picture in marked]
        share = min(1, len(paired) / max(1, sizes.get("test", 0) + sizes["fit"]))
        for split, size in sizes.items():
            count = 0 if split == "calibrate" else round(share * size)
            chosen[split], paired = paired[:count], paired[count:]
        rest = [picture for picture in pool if picture not in marked] + paired
        for split, size in sizes.items():
            count = size - len(chosen[split])
            chosen[split], rest = chosen[split] + rest[:count], rest[count:]
        return chosen

    def _by_use(self, rows: Sequence[ManifestRow]) -> tuple[list[str], list[str]]:
        """The pictures marked for testing and those that may be fitted on, each in a seeded order."""
        any_use = any(row.use for row in rows)
        test_on, fit_on = ([use.lower() for use in uses] for uses in (self.spec.test_on, self.spec.fit_on))
        tested = {row.picture for row in rows if row.use in test_on}
        pool = {row.picture for row in rows if row.use in fit_on or not any_use}
        if both := tested & pool:
            raise UsageError(
                f"data.{self.name}: the picture {min(both)!r} is marked for fitting and for testing"
            )
        if rows and not tested and not pool:
            uses = ", ".join(sorted({repr(row.use) for row in rows}))
            raise UsageError(
                f"data.{self.name}: the manifest's uses are {uses}; name them in fit_on and test_on"
            )
        first, second = (sorted(part, key=lambda name: digest(self._seed, name)) for part in (tested, pool))
        return first, second

    def _share(self, counts: Mapping[Split, int | None], available: int) -> dict[Split, int]:
        given = {split: count for split, count in counts.items() if count is not None}
        if (left := available - sum(given.values())) < 0:
            asked = " + ".join(f"{count} to {split}" for split, count in given.items())
            raise UsageError(f"data.{self.name} asks for {asked}, but has only {available} such pictures")
        rest = [split for split in counts if split not in given]
        shares = {split: (left + len(rest) - 1 - index) // len(rest) for index, split in enumerate(rest)}
        return {split: (given | shares)[split] for split in counts}

    @cached_property
    def _targeted(self) -> dict[Split, Images]:
        """Each clean image with its target: its namesake in another data set, or else the next in turn."""
        donor = self._other(self.spec.targets or self.name)
        side = donor._side or DEFAULT_SIDE
        by_stem = {} if donor is self else _by_stem(donor._clean_rows)

        def target(sample: Sample, index: int, others: Images) -> Sample | None:
            if row := by_stem.get(sample.path.stem):
                return Sample(path=row.path, picture=row.picture, side=side)
            turns = (others[(index + 1 + step) % len(others)] for step in range(len(others)))
            return next((replace(each, side=side) for each in turns if each.picture != sample.picture), None)

        return {
            split: Images(
                replace(sample, target=target(sample, index, donor.splits[split]))
                for index, sample in enumerate(images)
            )
            for split, images in self.splits.items()
        }

    def _class(self, row: ManifestRow) -> int | None:
        if self.spec.classes is None:
            return None
        text = {"name-prefix": row.path.stem, "folder": row.path.parent.name, "label": row.label}
        if not (number := re.match(r"[0-9]+(?![^\W_])", text[self.spec.classes])):
            raise UsageError(f"{row.path}: its {self.spec.classes} is not a class number")
        return int(number[0])

    def _needed(self, images: Images, what: str) -> Images:
        if not images:
            raise UsageError(f"data.{self.name} has no {what}")
        return images


def _rows(
    name: str, spec: DataSpec, root: Path, skip: Path
) -> tuple[list[ManifestRow], dict[str, list[ManifestRow]]]:
    """The clean rows, and the attacked ones by attack, each under its clean twin's picture."""
    if spec.manifest is None:
        listed = _folder_rows(root / (spec.folder or ""), skip)
    else:
        listed = read_manifest(root / spec.manifest)
        listed = [row for row in listed if spec.domain is None or _folded(row.domain) == _folded(spec.domain)]
    attacked: dict[str, list[ManifestRow]] = {}
    for attack, folder in spec.attacked.items():
        place = (root / folder).resolve()
        inside = [row for row in listed if spec.manifest and row.path.resolve().is_relative_to(place)]
        attacked[attack] = inside or [
            replace(row, picture=str(row.path)) for row in _folder_rows(root / folder, skip)
        ]
    taken = {row.path.resolve() for rows in attacked.values() for row in rows}
    clean = []
    for row in (row for row in listed if not taken or row.path.resolve() not in taken):
        if row.label in _CLEAN or (spec.classes == "label" and row.label.isdecimal()):
            clean.append(row)
        else:
            attacked.setdefault(row.label, []).append(row)
    if not clean:
        labels = f"; label them `clean` (the labels found are {', '.join(list(attacked)[:5])})" * bool(
            attacked
        )
        raise UsageError(
            f"data.{name} has no clean images{f' of domain {spec.domain!r}' * bool(spec.domain)}{labels}"
        )
    by_stem = _by_stem(clean)

    def paired(row: ManifestRow) -> ManifestRow:
        unnamed = PurePosixPath(row.picture.replace("\\", "/")).name == row.path.name
        twin = by_stem.get(row.path.stem)
        return replace(row, picture=twin.picture) if unnamed and twin else row

    return clean, {attack: [paired(row) for row in rows] for attack, rows in attacked.items()}


def _folded(name: str) -> str:
    """A name copied from a macOS folder has its accents decomposed."""
    return normalize("NFC", name).lower()


def _by_stem(rows: Sequence[ManifestRow]) -> dict[str, ManifestRow]:
    counts = Counter(row.path.stem for row in rows)
    return {row.path.stem: row for row in rows if counts[row.path.stem] == 1}


def _folder_rows(folder: Path, skip: Path) -> list[ManifestRow]:
    if not folder.is_dir():
        raise UsageError(
            f"there is no folder {folder}; paths start at --data, or else at the config's folder"
        )
    rows = [
        ManifestRow(path=path, picture=relative.with_suffix("").as_posix())
        for path in find_images(folder)
        if not is_entry(relative := path.relative_to(folder))
        and not path.resolve().is_relative_to(skip.resolve())
    ]
    if not rows:
        raise UsageError(f"found no images in {folder}")
    return rows
