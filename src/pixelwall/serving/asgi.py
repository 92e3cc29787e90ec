"""Reading a request, and noticing that its client has left."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from pixelwall.serving.config import MEGA, Config
from pixelwall.serving.gate import LARGE_BODY
from pixelwall.serving.refusals import Cause, Refusal, excerpt

_BODIES_IN_MEMORY = 8
"""Large requests may together hold this many times the limit on one."""


class Reader:
    """Reads request bodies within limits on size, time and total memory."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._held: dict[int, int] = {}

    @contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        """The body counts against the total until this ends."""
        try:
            yield
        finally:
            self._held.pop(id(request), None)

    async def read(self, request: Request) -> bytes:
        encoding = request.headers.get("content-encoding", "identity")
        if encoding.lower() != "identity":
            raise Refusal(Cause.UNSUPPORTED, f"Content-Encoding {excerpt(encoding)} is not supported.")
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise Refusal(Cause.UNSUPPORTED, "A multipart body is not supported: send the data itself.")
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async with asyncio.timeout(self.config.read_timeout):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    self._check_size(size := size + len(chunk))
                    if size > LARGE_BODY:
                        self._hold(request, size)
        except TimeoutError:
            message = f"The request took over {self.config.read_timeout:g} s to arrive (--read-timeout)."
            raise Refusal(Cause.SLOW_CLIENT, message) from None
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > self.config.max_body_mb * MEGA:
            message = f"The request is over {self.config.max_body_mb:g} MB (--max-body-mb)."
            raise Refusal(Cause.TOO_LARGE, message)

    def _hold(self, request: Request, size: int) -> None:
        self._held[id(request)] = size
        if sum(self._held.values()) > _BODIES_IN_MEMORY * self.config.max_body_mb * MEGA:
            raise Refusal(Cause.BUSY, "The image firewall holds too many large requests. Try again shortly.")


async def while_connected[T](receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, which is cancelled if the client leaves. The body must have been read."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    watcher = asyncio.ensure_future(watch())
    try:
        async with deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
