"""Writing one picture for each input."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from pathlib import Path, PurePath

from PIL import Image

from pixelwall.core.errors import UsageError
from pixelwall.images.walk import PathArgument, walk

_MAX_STEM_BYTES = 200  # File systems allow 255 for a whole name.


class OutputFolder:
    """Saves `<stem>.png`, or `<stem>-2.png` and so on when that name is taken.

    Results of an earlier run are replaced, but nothing is in a folder that holds one of the inputs.
    """

    def __init__(self, folder: PathArgument, inputs: Iterable[PathArgument]) -> None:
        """`inputs` are the files and folders that the command reads."""
        self.folder = Path(folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from error
        self._inputs = list(inputs)
        self._taken: set[str] = set()  # Case-folded, as some file systems compare them.
        self._last_number: dict[str, int] = {}

    def claim(self, source: PathArgument) -> Path:
        """Reserve the name for the result of `source`."""
        stem = os.fsencode(PurePath(source).stem)[:_MAX_STEM_BYTES].decode(errors="ignore") or "image"
        for number in count(self._last_number.get(stem, 0) + 1):
            path = self.folder / (f"{stem}.png" if number == 1 else f"{stem}-{number}.png")
            if path.name.casefold() not in self._taken and not (os.path.lexists(path) and self._holds_inputs):
                break
        self._taken.add(path.name.casefold())
        self._last_number[stem] = number
        return path

    def save(self, source: PathArgument, picture: Image.Image) -> Path:
        """Write the result of `source`, whole or not at all."""
        path = self.claim(source)
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            picture.save(partial, "PNG")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return path

    def wrote(self, path: PathArgument) -> bool:
        """Whether this is one of this run's results, which a search still under way may come across."""
        path = Path(path)
        taken = path.name.casefold() in self._taken
        return taken and path.suffix == ".png" and path.parent.resolve() == self.folder.resolve()

    @cached_property
    def _holds_inputs(self) -> bool:
        folder = os.path.realpath(self.folder)
        files = (Path(found.path) for found in walk(self._inputs) if not self.wrote(found.path))
        return any(
            folder in (os.path.realpath(file.parent), str(Path(os.path.realpath(file)).parent))
            for file in files
        )
