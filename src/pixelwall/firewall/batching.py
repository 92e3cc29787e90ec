"""Streams inputs as batches of readings, decoding ahead of the model in bounded memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from pixelwall.core.errors import ImageError, ImageTooLargeError
from pixelwall.images.frames import open_regular
from pixelwall.images.limits import Limits
from pixelwall.images.load import ImageSource
from pixelwall.images.readings import Reading, read_all

Event = Reading | ImageError | None
"""An input gives its readings, and then None, or the error that cut them short."""

_BATCH_PIXELS = 16_000_000
_AHEAD_PIXELS, _AHEAD_BYTES = 1_000_000, 4_000_000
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
            if (data := _snapshot(source)) is not None:
                waiting.append(pool.submit(decode, data))
                if len(waiting) >= ahead:
                    yield waiting.popleft().result()
            else:
                yield from _drain(waiting)
                yield events_of(source, limits)
        yield from _drain(waiting)


def _snapshot(source: ImageSource) -> bytes | None:
    """A small file's bytes, to decode later. A caller may refill a path once we ask for the next."""
    if isinstance(source, str | os.PathLike):
        with suppress(ImageError, OSError), open_regular(source) as file:  # Read in its turn, it says why.
            if os.fstat(file.fileno()).st_size < _AHEAD_BYTES:
                source = file.read(_AHEAD_BYTES)
    return source if isinstance(source, bytes) and len(source) < _AHEAD_BYTES else None


def _drain(waiting: deque[Future[Iterable[Event]]]) -> Iterator[Iterable[Event]]:
    while waiting:
        yield waiting.popleft().result()
