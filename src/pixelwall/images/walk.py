"""Finding the image files under some paths."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from pixelwall.core.errors import ImageError, UsageError
from pixelwall.images.formats import HEAD_BYTES, is_image
from pixelwall.images.frames import open_regular

PathArgument = str | os.PathLike[str]


@dataclass(frozen=True)
class Found:
    """One file, or a folder that could not be listed."""

    path: str
    explicit: bool = False
    """Named by the caller, so it counts as an image whatever it holds."""
    error: str | None = None


def walk(paths: Iterable[PathArgument]) -> Iterator[Found]:
    """Every file under the paths, in a fixed order, without opening any.

    Links are followed, and no folder is entered twice. Memory grows with the folders, not with the files
    outside the one being listed.
    """
    entered: set[tuple[int, int]] = set()
    roots = {PurePath(path): os.fspath(path) for path in paths}
    for root in roots.values():
        if not os.path.isdir(root):  # noqa: PTH112
            yield Found(root, explicit=True)
            continue
        folders = [root]
        while folders:
            folder = folders.pop()
            try:
                files, below = _list(folder, entered)
            except OSError as error:
                yield Found(folder, error=f"the folder cannot be read: {error.strerror}")
                continue
            listed = (os.path.join(folder, name) for name in files)  # noqa: PTH118
            yield from (Found(path) for path in listed if PurePath(path) not in roots)
            folders += reversed(below)


def _list(folder: str, entered: set[tuple[int, int]]) -> tuple[list[str], list[str]]:
    status = Path(folder).stat()
    if (identity := (status.st_dev, status.st_ino)) in entered:
        return [], []
    entered.add(identity)
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            # `isdir` answers False for a link that points at itself, where `entry.is_dir` raises.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                folders.append(entry.path)
            else:
                files.append(entry.name)
    return sorted(files), sorted(folders)


def read_head(path: str, size: int = HEAD_BYTES) -> bytes | None:
    """A file's first bytes. Empty for a pipe, device or dangling link; None if they cannot be read."""
    try:
        with open_regular(path) as file:
            return file.read(size)
    except OSError:
        return None
    except ImageError as error:
        nothing_there = getattr(error.__cause__, "errno", errno.ENOENT) in (errno.ENOENT, errno.ELOOP)
        return b"" if nothing_there else None


def counts_as_image(found: Found, head: bytes | None) -> bool:
    """What cannot be looked at counts, so that it is reported rather than passed over."""
    return found.explicit or head is None or is_image(found.path, head)


def find_images(
    paths: PathArgument | Iterable[PathArgument], *, on_skip: Callable[[str], object] | None = None
) -> Iterator[Path]:
    """The files that hold an image or claim to, lazily. An unreadable folder raises `UsageError`."""
    for found in walk([paths] if isinstance(paths, str | os.PathLike) else paths):
        if found.error:
            raise UsageError(f"{found.path!r}: {found.error}")
        if counts_as_image(found, read_head(found.path)):
            yield Path(found.path)
        elif on_skip:
            on_skip(found.path)
