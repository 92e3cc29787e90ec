"""From files, which may be images or shards of them, to results."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from pixelwall.bulk.archives import SHARD_HEAD_BYTES, is_tar, tar_images
from pixelwall.bulk.tables import is_table, table_images
from pixelwall.core.errors import ImageError
from pixelwall.core.verdict import Verdict
from pixelwall.images.formats import sniff
from pixelwall.images.limits import DEFAULT_LIMITS
from pixelwall.images.load import ImageSource
from pixelwall.images.walk import Found, PathArgument, counts_as_image, read_head, walk

if TYPE_CHECKING:
    from pixelwall.firewall.standalone import Firewall

_RUN_LENGTH = 8192  # Bounds how many skipped files can queue behind one image that is waiting for its batch.


class Job(NamedTuple):
    found: Found
    start: int = 0
    """How many of a shard's images an earlier run has scanned."""


@dataclass(frozen=True)
class Result:
    """A plain file gives one. A shard gives one for each image, and then one for itself."""

    file: str
    position: int = 0
    member: str | None = None
    verdict: Verdict | None = None
    """None for a skipped file, and for a shard that was read to its end."""

    @property
    def path(self) -> str:
        return self.file if self.member is None else f"{self.file}::{self.member}"

    @property
    def ends_file(self) -> bool:
        return self.member is None

    @property
    def outcome(self) -> str | None:
        """`clean`, `adversarial`, `error` or `skipped`; None for the end of a shard."""
        if self.verdict is not None:
            return self.verdict.verdict
        return None if self.position else "skipped"

    def as_dict(self) -> dict[str, Any]:
        return {"path": self.path} | ({} if self.verdict is None else self.verdict.as_dict())


Entry = tuple[Result, ImageSource | None]
"""A result, with the image to scan if it still lacks a verdict."""


def scan_paths(paths: Iterable[PathArgument], firewall: Firewall) -> Iterator[tuple[str, Verdict]]:
    """The path and verdict of every image in these files, folders and shards, in order."""
    for result in scan_jobs(map(Job, walk(paths)), firewall):
        if result.verdict is not None:
            yield result.path, result.verdict


def scan_jobs(jobs: Iterable[Job], firewall: Firewall) -> Iterator[Result]:
    entries = chain.from_iterable(map(entries_of, jobs))
    for first in entries:
        yield from _scan(chain([first], islice(entries, _RUN_LENGTH)), firewall)


def _scan(entries: Iterable[Entry], firewall: Firewall) -> Iterator[Result]:
    waiting: deque[tuple[Result, bool]] = deque()

    def sources() -> Iterator[ImageSource]:
        for result, source in entries:
            waiting.append((result, source is None))
            if source is not None:
                yield source

    for verdict in firewall.scan_many(sources()):
        while waiting[0][1]:
            yield waiting.popleft()[0]
        yield replace(waiting.popleft()[0], verdict=verdict)
    yield from (result for result, _ in waiting)


def entries_of(job: Job) -> Iterator[Entry]:
    path = job.found.path
    if job.found.error:
        yield Result(path, verdict=Verdict.failed(job.found.error)), None
        return
    head = read_head(path, SHARD_HEAD_BYTES)
    if head is not None and is_tar(path, head):
        members: Iterator[tuple[str, ImageSource | ImageError]] = tar_images(path, DEFAULT_LIMITS)
    elif head is not None and is_table(path, head):
        members = table_images(path)
    else:
        yield Result(path), path if counts_as_image(job.found, head) else None
        return
    position, failure = job.start, None
    try:
        for name, content in islice(members, job.start, None):
            if isinstance(content, ImageError):
                yield Result(path, position, name, Verdict.failed(str(content))), None
            else:
                yield Result(path, position, name), content
            position += 1
    except ImageError as error:
        failure = str(error)
    except Exception as error:  # tarfile, zlib, lzma and pyarrow share no base class.
        failure = f"truncated or corrupt shard: {' '.join(str(error).split())[:200]}"
    also_image = sniff(head) is not None  # One file can be both, and a decoder would see the image.
    if not position and job.found.explicit and not (failure or also_image):
        failure = "the shard holds no images"
    if failure and not (also_image and not position):
        yield Result(path, position, verdict=Verdict.failed(failure)), None
    else:
        yield Result(path, position), path if also_image else None
