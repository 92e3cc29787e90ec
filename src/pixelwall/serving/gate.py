"""The core that the proxy, the middleware and the guardrail share: scan a request's images or refuse it."""

import asyncio
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from pixelwall.core.errors import ImageError
from pixelwall.firewall.probe import probe_picture
from pixelwall.firewall.standalone import Firewall
from pixelwall.images.frames import peek_sizes
from pixelwall.serving.config import MEGA, Config
from pixelwall.serving.encoding import budgets
from pixelwall.serving.refusals import Cause, Refusal
from pixelwall.serving.scanner import Scanned, Scanner, Upload
from pixelwall.serving.sources import decode_inline, fetch_all, is_remote
from pixelwall.serving.telemetry import Telemetry, Visit
from pixelwall.serving.wire import Slot
from pixelwall.store.secret import VARIABLE, load_secret

LARGE_BODY = 2**19
"""Work on more bytes than this leaves the event loop, where it would hold up every other request."""
_PROBE_INTERVAL = 2.0

logger = logging.getLogger("pixelwall")


async def off_loop_if_large[T](size: int, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(function, *arguments) if size > LARGE_BODY else function(*arguments)


def detector_failed(error: BaseException, visit: Visit) -> Refusal:
    logger.error("the scan for request %s failed", visit.id, exc_info=error)
    return Refusal(Cause.DETECTOR_FAILED, f"The image firewall could not scan the request (id {visit.id}).")


class Gate:
    def __init__(self, firewall: Firewall, config: Config) -> None:
        self.firewall, self.config = firewall, config
        self.telemetry = Telemetry(firewall.fingerprint, config.audit_log)
        self.scanner = Scanner(firewall, config)
        self.telemetry.gauge("queued_images", "Images waiting for a scan.", self.scanner.queued)
        self.telemetry.gauge("cache_bytes", "Memory that the cache holds.", self.scanner.cache_bytes)
        # Threads apart from the loop's default ones, which large text requests need.
        self._headers = ThreadPoolExecutor(2, "pixelwall-headers")
        self._prober = ThreadPoolExecutor(1, "pixelwall-probe")
        self._probe: Future[Any] | None = None
        self._probed_at = -math.inf

    @classmethod
    def load(cls, config: Config) -> Self:
        firewall = Firewall.load(config.detector, device=config.device)
        if config.keyed and firewall.takes_secret:
            firewall = firewall.keyed(load_secret(config.secret_file))
        elif config.keyed and (config.secret_file or os.environ.get(VARIABLE)):
            logger.warning("the secret is not used: this detector takes no keyed look")
        return cls(firewall, config)

    async def clear(self, slots: Sequence[Slot], body_size: int, visit: Visit) -> None:
        """Put a scanned file in every slot, or raise a `Refusal` and fill none."""
        visit.images_found = len(slots)
        remote = [slot for slot in slots if is_remote(slot)]
        fetched = await fetch_all(remote, self.config) if remote else {}
        body_size += sum(len(fetched[slot.source]) for slot in remote) * 4 // 3
        if remote and body_size > self.config.max_body_mb * MEGA:
            message = f"With its images, the request is over {self.config.max_body_mb:g} MB (--max-body-mb)."
            raise Refusal(Cause.TOO_LARGE, message)
        uploads = await off_loop_if_large(body_size, self._uploads, slots, fetched, body_size)

        cached = [self.scanner.cached(upload) for upload in uploads]
        missing = [index for index, result in enumerate(cached) if result is None]
        fresh = iter(await self._scan([slots[i] for i in missing], [uploads[i] for i in missing], visit))
        results = [result or next(fresh) for result in cached]

        for slot, upload, result, hit in zip(slots, uploads, results, cached, strict=True):
            found = {"param": slot.param, "sha256": upload.sha256, "outcome": result.outcome}
            visit.images.append(found | {"cached": hit is not None} | result.verdict.as_dict())
        for slot, result in zip(slots, results, strict=True):
            if result.outcome == "blocked":
                message = f"Image rejected by the image firewall (id {visit.id})."
                raise Refusal(Cause.BLOCKED, message, slot.param, self.config.block_code)
        for slot, result in zip(slots, results, strict=True):
            slot.fill(result.media_type, result.base64)

    async def ready(self) -> bool:
        """Whether the detector scans a picture. It skips the queue: busy must not read as broken."""
        if self._probe is None or (
            self._probe.done() and time.monotonic() > self._probed_at + _PROBE_INTERVAL
        ):
            self._probe = self._prober.submit(self.firewall.scan, probe_picture())
            self._probed_at = time.monotonic()
        try:
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._probe)), self.config.scan_timeout)
        except Exception as error:
            logger.error("the readiness scan failed: %r", error)
            return False
        return True

    def close(self) -> None:
        self.scanner.close()
        self._headers.shutdown(wait=False)
        self._prober.shutdown(wait=False)
        self.telemetry.close()

    def _uploads(self, slots: Sequence[Slot], fetched: dict[str, bytes], body_size: int) -> list[Upload]:
        files = [fetched[slot.source] if is_remote(slot) else decode_inline(slot) for slot in slots]
        allowed = budgets([len(file) for file in files], body_size, self.config)
        return [
            Upload(file, hashlib.sha256(file).hexdigest(), budget)
            for file, budget in zip(files, allowed, strict=True)
        ]

    async def _scan(self, slots: Sequence[Slot], uploads: Sequence[Upload], visit: Visit) -> list[Scanned]:
        if not uploads:
            return []
        try:
            async with asyncio.timeout(self.config.scan_timeout):
                loop = asyncio.get_running_loop()
                pixels = await loop.run_in_executor(self._headers, self._pixel_counts, slots, uploads)
                results = await self.scanner.scan(uploads, pixels)
        except TimeoutError as error:
            raise detector_failed(error, visit) from error
        scanned = []
        for slot, result in zip(slots, results, strict=True):
            if isinstance(result, ImageError):
                raise Refusal.of_image(result, slot.param)
            if isinstance(result, BaseException):
                raise detector_failed(result, visit)
            scanned.append(result)
        return scanned

    def _pixel_counts(self, slots: Sequence[Slot], uploads: Sequence[Upload]) -> list[int]:
        """From the headers alone, so that too much work is refused before any of it is done."""
        counts: dict[str, int] = {}
        for slot, upload in zip(slots, uploads, strict=True):
            try:
                if upload.sha256 not in counts:
                    counts[upload.sha256] = math.prod(peek_sizes(upload.data, self.scanner.limits)[0])
            except ImageError as error:
                raise Refusal.of_image(error, slot.param) from None
        if sum(counts.values()) > (most := self.config.max_request_megapixels) * MEGA:
            message = f"The request's images hold over {most:g} megapixels (--max-request-megapixels)."
            raise Refusal(Cause.TOO_LARGE, message)
        return [counts[upload.sha256] for upload in uploads]
