"""Writes that a kill cannot leave half done."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _staging_name(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.parent / f".{uuid.uuid4().hex}.partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` in one step if the block succeeds."""
    staged = _staging_name(path)
    try:
        yield staged
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_file(path) as staged:
        staged.write_bytes(data)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which becomes `path` if the block succeeds.

    A new folder appears whole. No portable call swaps two folders, so in an existing one each
    top-level file is replaced in a step of its own, and other files there are kept.
    """
    staged = _staging_name(path)
    staged.mkdir()
    try:
        yield staged
        if path.exists():
            for file in staged.iterdir():
                file.replace(path / file.name)
        else:
            staged.rename(path)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
