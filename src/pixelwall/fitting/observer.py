"""Progress and unreadable images in long jobs, kept apart from the terminal."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Image

from pixelwall.core.errors import ImageError
from pixelwall.images.load import ImageSource, load_image
from pixelwall.models.preprocessing import squeezed


@dataclass(frozen=True, kw_only=True)
class Observer:
    track: Callable[[Iterable[Any], str, int], Iterable[Any]] = lambda items, what, total: items
    skip: Callable[[Any, ImageError], None] | None = None
    """Gets each unreadable image, which is then left out. Without it the error is raised."""

    def pictures(self, sources: Iterable[ImageSource]) -> Iterator[Image]:
        for source in sources:
            try:
                yield squeezed(load_image(source))
            except ImageError as error:
                self.failed(source, error)

    def quiet(self) -> Observer:
        """For reading images a second time, without reporting the same ones again."""
        return replace(self, skip=self.skip and (lambda source, error: None))

    def failed(self, source: ImageSource, error: ImageError) -> None:
        if self.skip is None:
            raise error
        self.skip(source, error)
