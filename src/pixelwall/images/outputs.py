"""Writing one picture for each input."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from pathlib import Path, PurePath

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pixelwall.core.errors import UsageError
from pixelwall.images.walk import PathArgument, read_head, walk

_MAX_STEM_BYTES = 200  # File systems allow 255 for a whole name.
_MARK = b"pxWL"
"""A private PNG chunk. Decoders ignore it, and its last capital tells editors to drop it."""


class OutputFolder:
    """Saves `<stem>.png`, or `<stem>-2.png` and so on when that name is taken.

    Only earlier results of the same kind are replaced, and none in a folder that holds one of the inputs.
    """

    def __init__(self, folder: PathArgument, inputs: Iterable[PathArgument], kind: str = "picture") -> None:
        """`inputs` are the files and folders that the command reads."""
        self.folder = Path(folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from error
        self._inputs = list(inputs)
        self._kind = kind.encode()
        self._written: set[str] = set()
        self._taken: set[str] = set()  # Case-folded, as some file systems compare them.
        self._last_number: dict[str, int] = {}

    def claim(self, source: PathArgument) -> Path:
        """Reserve the name for the result of `source`."""
        stem = os.fsencode(PurePath(source).stem)[:_MAX_STEM_BYTES].decode(errors="ignore") or "image"
        for number in count(self._last_number.get(stem, 0) + 1):
            path = self.folder / (f"{stem}.png" if number == 1 else f"{stem}-{number}.png")
            if path.name.casefold() not in self._taken and self._may_write(path):
                break
        self._taken.add(path.name.casefold())
        self._last_number[stem] = number
        return path

    def save(self, source: PathArgument, picture: Image.Image) -> Path:
        """Write the result of `source`, whole or not at all."""
        path = self.claim(source)
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        (chunks := PngInfo()).add(_MARK, self._kind)
        try:
            picture.save(partial, "PNG", pnginfo=chunks)
            partial.replace(path)
            self._written.add(path.name)
        finally:
            partial.unlink(missing_ok=True)
        return path

    def wrote(self, path: PathArgument) -> bool:
        """Whether this is one of this run's results, which a search still under way may come across."""
        path = Path(path)
        return path.name in self._written and path.parent.resolve() == self.folder.resolve()

    def _may_write(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        return _MARK + self._kind in (read_head(str(path), 128) or b"") and not self._holds_inputs

    @cached_property
    def _holds_inputs(self) -> bool:
        folder = os.path.realpath(self.folder)
        files = (Path(found.path) for found in walk(self._inputs) if not self.wrote(found.path))
        return any(
            folder in (os.path.realpath(file.parent), str(Path(os.path.realpath(file)).parent))
            for file in files
        )
