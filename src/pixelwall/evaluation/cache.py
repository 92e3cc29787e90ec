"""Finished stages, filed under a hash of everything that went into them."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pixelwall.store.folder import atomic_folder, write_atomic

_PACKAGE = Path(__file__).parents[1]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def is_entry(relative: Path) -> bool:
    """Whether a path leads into the images of some evaluation's cache."""
    return bool(re.search(r"(^|/)(attacks|look-alikes|patches)/[0-9a-f]{24}/", relative.as_posix()))


def identity(value: Any) -> Any:
    """Settings as JSON in which each local model, detector or other path carries its files' state."""
    if isinstance(value, BaseModel):
        return [type(value).__name__, identity(value.model_dump(mode="json"))]
    if isinstance(value, dict):
        return {name: identity(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [identity(each) for each in value]
    if isinstance(value, str) and Path(value).is_absolute() and os.path.exists(value):  # noqa: PTH110
        return [value, _states([Path(value), *Path(value).rglob("*")])]
    return value


def shipped_weights() -> Any:
    """The state of the package's own weights, which can be rebuilt without a new release."""
    return _states(_PACKAGE.rglob("*.safetensors"))


def _states(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    files = [(path.name, path.stat()) for path in sorted(paths) if path.is_file()]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in files]


class Cache:
    """Each entry appears whole or not at all, so a run may be killed, and several may share the folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            self._release = version("pixelwall")
        except PackageNotFoundError:
            self._release = "source"

    def place(self, stage: str, key: Any) -> Path:
        return self.root / stage / digest(self._release, key)

    def value(self, stage: str, key: Any, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, as it reads back from JSON."""
        file = self.place(stage, key).with_suffix(".json")
        if not file.exists():
            write_atomic(file, json.dumps(compute()).encode())
        return json.loads(file.read_bytes())

    def folder(self, stage: str, key: Any, fill: Callable[[Path], object]) -> Path:
        """A folder as `fill` leaves it."""
        folder = self.place(stage, key)
        if not folder.exists():
            with atomic_folder(folder) as staged:
                fill(staged)
        return folder
