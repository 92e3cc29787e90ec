"""From what a client wrote to an image file's bytes. Nothing here reads the local disk."""

import asyncio
import binascii
import re
from collections.abc import Sequence

import aiohttp
from yarl import URL

from pixelwall.serving.config import MEGA, Config
from pixelwall.serving.refusals import Cause, Refusal, excerpt
from pixelwall.serving.wire import Slot

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)


def is_remote(slot: Slot) -> bool:
    return slot.source[:8].lower().startswith(("http://", "https://"))


def decode_inline(slot: Slot) -> bytes:
    """The bytes of a data URI or of bare base64, which may be wrapped in lines but must be exact."""
    header = _DATA_URI.match(slot.source)
    text = slot.source[header.end() :] if header else slot.source
    try:
        return binascii.a2b_base64(text.replace("\n", "").replace("\r", ""), strict_mode=True)
    except ValueError as error:
        if header:
            raise Refusal(Cause.UNDECODABLE, f"the image is not valid base64: {error}.", slot.param) from None
        message = "expected a base64 data URI, an http(s) URL or base64. Local files are never read."
        raise Refusal(Cause.UNSUPPORTED, message, slot.param) from None


async def fetch_all(slots: Sequence[Slot], config: Config) -> dict[str, bytes]:
    """The bytes at each distinct URL. No request is made unless every URL is on an allowed host."""
    by_url = {slot.source: slot for slot in reversed(slots)}
    urls = {source: _allowed_url(source, slot, config) for source, slot in by_url.items()}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=8),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"accept-encoding": "identity", "user-agent": "pixelwall"},
        auto_decompress=False,
    ) as session:
        fetcher = _Fetcher(session, config)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {key: group.create_task(fetcher.fetch(url, by_url[key])) for key, url in urls.items()}
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return {source: task.result() for source, task in tasks.items()}


class _Fetcher:
    """Fetches for one request, which share its size limit."""

    def __init__(self, session: aiohttp.ClientSession, config: Config) -> None:
        self.session, self.config = session, config
        self.room = config.max_body_mb * MEGA

    async def fetch(self, url: URL, slot: Slot) -> bytes:
        # The messages leave out the URL, whose query may be a key.
        try:
            async with asyncio.timeout(self.config.fetch_timeout):
                for _ in range(self.config.max_redirects + 1):
                    async with self.session.get(url, allow_redirects=False) as response:
                        if response.status == 200:
                            return await self._read(response, slot)
                        if response.status not in _REDIRECTS or "location" not in response.headers:
                            raise _failed(slot, f"its server answered {response.status}")
                        url = _allowed_url(response.headers["location"], slot, self.config, base=url)
        except TimeoutError:
            raise _failed(slot, f"it took over {self.config.fetch_timeout:g} s (--fetch-timeout)") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise _failed(slot, f"the connection failed ({type(error).__name__})") from None
        raise _failed(slot, f"it redirects over {self.config.max_redirects} times (--max-redirects)")

    async def _read(self, response: aiohttp.ClientResponse, slot: Slot) -> bytes:
        chunks = []
        if (response.content_length or 0) <= self.room:
            async for chunk in response.content.iter_any():
                self.room -= len(chunk)
                if self.room < 0:
                    break
                chunks.append(chunk)
            else:
                return b"".join(chunks)
        message = f"the request's image URLs hold over {self.config.max_body_mb:g} MB (--max-body-mb)."
        raise Refusal(Cause.TOO_LARGE, message, slot.param)


def _allowed_url(text: str, slot: Slot, config: Config, base: URL | None = None) -> URL:
    """The object that is checked here is the one that is fetched, so no second parser can disagree."""
    try:
        url = base.join(URL(text)) if base else URL(text)
        host, port = url.host_subcomponent, url.port
    except ValueError:
        raise _failed(slot, "its URL is not valid") from None
    if url.scheme not in ("http", "https") or not host or url.user or url.password:
        raise _failed(slot, "its URL must be http(s), with a host and no user name")
    for allowed in config.allow_host:
        for name in (host, f"{host}:{port}"):
            if name == allowed or (allowed.startswith("*.") and name.endswith(allowed[1:])):
                return url
    raise Refusal(
        Cause.HOST_NOT_ALLOWED,
        f"images are not fetched from {excerpt(host)}. Send the image as base64, "
        f"or have the firewall's operator add --allow-host {excerpt(host)}.",
        slot.param,
    )


def _failed(slot: Slot, why: str) -> Refusal:
    return Refusal(Cause.FETCH_FAILED, f"the image could not be fetched: {why}.", slot.param)
