"""Streams inputs as batches of readings, decoding ahead of the model in bounded memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

from pixelwall.core.errors import ImageError, ImageTooLargeError
from pixelwall.images.limits import Limits
from pixelwall.images.load import ImageSource
from pixelwall.images.readings import Reading, read_all

Event = Reading | ImageError | None
"""An input gives its readings, and then None, or the error that cut them short."""

_BATCH_PIXELS = 16_000_000
_AHEAD_PIXELS = 1_000_000
"""Larger files wait for their turn, so that only one of them is in memory at a time."""


def batches(sources: Iterable[ImageSource], limits: Limits, size: int) -> Iterator[list[Event]]:
    batch: list[Event] = []
    pixels = 0
    for event in chain.from_iterable(_decoded_ahead(iter(sources), limits, size)):
        batch.append(event)
        if isinstance(event, Reading):
            pixels += event.picture.width * event.picture.height
        del event
        if len(batch) >= 2 * size or pixels >= _BATCH_PIXELS:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch


def events_of(source: ImageSource, limits: Limits) -> Iterator[Event]:
    try:
        yield from read_all(source, limits=limits)
    except ImageError as error:
        yield error
    else:
        yield None


def _decoded_ahead(sources: Iterator[ImageSource], limits: Limits, ahead: int) -> Iterator[Iterable[Event]]:
    small = replace(limits, pixels=min(limits.pixels, _AHEAD_PIXELS))

    def decode(source: ImageSource) -> Iterable[Event]:
        events = list(events_of(source, small))
        return events_of(source, limits) if isinstance(events[-1], ImageTooLargeError) else events

    waiting: deque[Future[Iterable[Event]]] = deque()
    with ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) // 2))) as pool:
        for source in sources:
            if _is_stable(source):
                waiting.append(pool.submit(decode, source))
                if len(waiting) >= ahead:
                    yield waiting.popleft().result()
            else:
                yield from _drain(waiting)
                yield events_of(source, limits)
        yield from _drain(waiting)


def _is_stable(source: ImageSource) -> bool:
    """Whether it can be read later, and twice: a caller may refill an array once we ask for the next."""
    if isinstance(source, bytes):
        return len(source) < 4 * _AHEAD_PIXELS
    return isinstance(source, str | os.PathLike) and os.path.isfile(source)  # noqa: PTH113


def _drain(waiting: deque[Future[Iterable[Event]]]) -> Iterator[Iterable[Event]]:
    while waiting:
        yield waiting.popleft().result()
