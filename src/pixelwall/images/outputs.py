"""Writing one picture for each input."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path, PurePath

from PIL import Image

from pixelwall.core.errors import UsageError

_MAX_STEM_BYTES = 200  # File systems allow 255 for a whole name.


class OutputFolder:
    """Saves `<stem>.png`, or `<stem>-2.png` and so on when that would replace an input or an earlier result.

    A file left by an earlier run is replaced, unless it could be one of this run's inputs.
    """

    def __init__(self, folder: str | Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
        """`inputs` are the files and folders that the command reads."""
        self.folder = Path(folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from error
        self._inputs = {Path(os.path.realpath(path)) for path in inputs}
        self._taken: set[str] = set()
        self._last_number: dict[str, int] = {}

    def claim(self, source: str | os.PathLike[str]) -> Path:
        """Reserve the name for the result of `source`."""
        stem = os.fsdecode(os.fsencode(PurePath(source).stem)[:_MAX_STEM_BYTES]) or "image"
        for number in count(self._last_number.get(stem, 0) + 1):
            path = self.folder / (f"{stem}.png" if number == 1 else f"{stem}-{number}.png")
            if path.name.casefold() not in self._taken and not self._may_be_input(path):
                break
        self._taken.add(path.name.casefold())
        self._last_number[stem] = number
        return path

    def save(self, source: str | os.PathLike[str], picture: Image.Image) -> Path:
        """Write the result of `source`, whole or not at all."""
        path = self.claim(source)
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            picture.save(partial, "PNG")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return path

    def _may_be_input(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return False
        real = Path(os.path.realpath(path))
        return path.is_symlink() or not self._inputs.isdisjoint([real, *real.parents])
