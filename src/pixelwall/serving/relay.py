"""An ASGI application that passes each request to the upstream, and its answer back as it comes."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

import aiohttp
from prometheus_client import Counter
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from yarl import URL

from pixelwall.serving.asgi import while_connected
from pixelwall.serving.refusals import Cause, Dialect, Refusal
from pixelwall.serving.routes import dialect_of

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer".split()
    + b"transfer-encoding upgrade host".split()
)
_WHOLE_ANSWER = 2**22
"""An answer of known length up to this is read before it is begun, so that a cut one can still be a 502."""
_KEEP_ALIVE = 2
"""Seconds. Below the five after which uvicorn, in most model servers, closes an idle connection."""

logger = logging.getLogger("pixelwall")


class Relay:
    def __init__(self, upstream: str, timeout: float, failures: Counter) -> None:
        self.upstream, self.timeout, self.failures = str(URL(upstream)).rstrip("/"), timeout, failures

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        body = (await receive())["body"]  # The middleware gives it whole.
        with suppress(ClientDisconnect):
            await while_connected(receive, self._exchange(scope, body, receive, send))

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),  # Or one client's cookies would serve the next.
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        ) as self.session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _exchange(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        dialect = dialect_of(scope["path"])
        query = scope["query_string"].decode("latin-1")
        url = URL(self.upstream + quote(scope["path"], "/:@") + (f"?{query}" if query else ""), encoded=True)
        headers = [
            (name.decode(), value.decode(errors="replace")) for name, value in _end_to_end(scope["headers"])
        ]
        try:
            async with self.session.request(
                scope["method"], url, headers=headers, data=body or None, allow_redirects=False
            ) as answer:
                if 300 <= answer.status < 400 and "location" in answer.headers:
                    # A client would follow it with its original, unscanned request.
                    raise Refusal(Cause.UPSTREAM_FAILED, "The model server answered with a redirect.")
                start = {
                    "type": "http.response.start",
                    "status": answer.status,
                    "headers": _end_to_end(answer.raw_headers),
                }
                if answer.content_length is not None and answer.content_length <= _WHOLE_ANSWER:
                    whole = await answer.read()
                    await send(start)
                    return await send({"type": "http.response.body", "body": whole})
                await send(start)
                return await self._stream(answer, dialect, send)
        except (aiohttp.ClientError, TimeoutError, Refusal) as error:
            response = self._failure(error).response(dialect)
        await response(scope, receive, send)

    async def _stream(self, answer: aiohttp.ClientResponse, dialect: Dialect, send: Send) -> None:
        last = b""
        try:
            async for chunk in answer.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except (aiohttp.ClientError, TimeoutError) as error:
            last = _error_event(self._failure(error), answer, dialect)
            if not last:
                return  # The server then drops the connection, so the answer cannot pass for whole.
        await send({"type": "http.response.body", "body": last})

    def _failure(self, error: Exception) -> Refusal:
        self.failures.inc()
        # Only the type: aiohttp's messages can quote the request's URL and headers.
        logger.warning(
            "the upstream failed: %s", error if isinstance(error, Refusal) else type(error).__name__
        )
        if isinstance(error, Refusal):
            return error
        if isinstance(error, TimeoutError):
            return Refusal(Cause.UPSTREAM_SILENT, "The model server did not answer in time.")
        return Refusal(Cause.UPSTREAM_FAILED, "The model server cannot be reached, or broke off its answer.")


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = [(name.lower(), value) for name, value in headers]
    named = {
        word.strip() for name, value in lowered if name == b"connection" for word in value.lower().split(b",")
    }
    return [(name, value) for name, value in lowered if name not in _HOP_BY_HOP and name not in named]


def _error_event(refusal: Refusal, answer: aiohttp.ClientResponse, dialect: Dialect) -> bytes:
    """A last event that makes the SDKs raise, or nothing if this kind of answer cannot take one."""
    if "content-encoding" in answer.headers or answer.content_length is not None:
        return b""
    error = json.dumps(refusal.payload(dialect))
    events = {
        "text/event-stream": f"\n\nevent: error\ndata: {error}\n\n",
        "application/x-ndjson": f"{error}\n",
    }
    return events.get(answer.content_type, "").encode()
