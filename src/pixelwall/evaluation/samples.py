"""Images on their way through an evaluation. They stay on disk until a batch is wanted."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from pixelwall.attacks.batch import BATCH_PIXELS, read_picture, stack_pictures
from pixelwall.attacks.journal import file_digest
from pixelwall.core.errors import ImageError, UsageError

_SMALL_PIXELS = 224 * 224


def _read(path: Path, side: int | None) -> Image:
    try:
        return read_picture(path, side)
    except ImageError as error:
        raise UsageError(f"{path}: {error}") from error


@lru_cache(4096)
def _read_small(path: Path, side: int | None, content: str | None) -> Image:
    """Every defence reads the same images again. This keeps 0.8 GB of them at most."""
    return _read(path, side)


@dataclass(frozen=True, kw_only=True)
class Sample:
    path: Path
    picture: str
    """Shared by every version of one photo."""
    side: int | None = None
    """The centre square is resized to this. None keeps the file's own pixels."""
    label: int | None = None
    twin: Sample | None = None
    """The clean image that this one was made from."""
    target: Sample | None = None
    """What a transfer attack makes it look like."""
    prompt: str | None = None
    """The one prompt that it was made for."""
    outcome: Mapping[str, Any] = field(default_factory=dict)
    """What the attack harness found: `success`, `linf` and `l2`."""

    def read(self) -> Image:
        if self.size[0] * self.size[1] > _SMALL_PIXELS:
            return _read(self.path, self.side)
        return _read_small(self.path, self.side, self.content).copy()

    @cached_property
    def size(self) -> tuple[int, int]:
        return (self.side, self.side) if self.side else _read(self.path, None).size

    @cached_property
    def content(self) -> str | None:
        return file_digest(self.path)

    @property
    def digest(self) -> str:
        """Equal for samples that give the same pixels."""
        return f"{self.content} {self.side}"


class Images(tuple[Sample, ...]):
    """Samples in a fixed order."""

    def pictures(self) -> Iterator[Image]:
        return (sample.read() for sample in self)

    def pixels(self) -> Tensor:
        """All of them as [B,3,H,W] in [0,1], on the CPU."""
        if len({sample.size for sample in self}) != 1:
            raise UsageError("this step needs images of one size; set `size` on the data set")
        return stack_pictures(list(self.pictures()))

    def twins(self) -> Images:
        return self._related("clean twin", (sample.twin for sample in self))

    def targets(self) -> Images:
        return self._related(
            "known target (an image of its name in the data set that `targets` names)",
            (sample.target for sample in self),
        )

    def batches(self, size: int) -> Iterator[Images]:
        """Runs of images of one shape, in order. Large images make smaller batches."""
        for (width, height), run in groupby(self, key=lambda sample: sample.size):
            count = max(1, min(size, 2 * BATCH_PIXELS // (width * height)))
            while batch := Images(islice(run, count)):
                yield batch

    @property
    def digests(self) -> list[str]:
        return [sample.digest for sample in self]

    def _related(self, what: str, related: Iterable[Sample | None]) -> Images:
        found = []
        for sample, other in zip(self, related, strict=True):
            if other is None:
                raise UsageError(f"{sample.path} has no {what}, which this study needs")
            found.append(other)
        return Images(found)
