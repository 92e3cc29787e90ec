"""From an image file to a verdict and the file to forward, on worker threads and through a cache."""

import asyncio
import base64
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from cachetools import LRUCache

from pixelwall.core.errors import DetectorError, ImageError
from pixelwall.core.verdict import Verdict
from pixelwall.firewall.repairer import Repairer
from pixelwall.firewall.standalone import Firewall
from pixelwall.images.limits import Limits
from pixelwall.images.load import load_image
from pixelwall.serving.batching import Lane
from pixelwall.serving.config import MEGA, Config, read_allowlist
from pixelwall.serving.encoding import Encoded, encode

SMALL_PIXELS = 2**20
"""Larger images take a queue of their own, one at a time, so that they delay no small ones."""
_ENTRY_BYTES = 1024
"""About what a cache entry takes beside its image."""

Outcome = Literal["passed", "blocked", "logged", "allowlisted", "repaired", "purified"]


@dataclass(frozen=True)
class Upload:
    data: bytes
    sha256: str
    budget: int
    """Bytes that the forwarded file may take."""

    @property
    def key(self) -> Hashable:
        return self.sha256, self.budget


@dataclass(frozen=True)
class Scanned:
    verdict: Verdict
    """On the picture as it arrived, before any repair."""
    outcome: Outcome
    media_type: str
    base64: str
    """The file to forward. Empty if blocked."""


class Scanner:
    def __init__(self, firewall: Firewall, config: Config) -> None:
        self.firewall, self.config = firewall, config
        self.limits = Limits(pixels=max(1, int(config.max_megapixels * MEGA)))
        self._fingerprint = firewall.fingerprint
        self._allowlist = read_allowlist(config.allowlist) if config.allowlist else frozenset()
        self._repairer: Repairer | None = None
        if config.action == "repair" or config.purify:
            self._repairer = Repairer(
                firewall, config.repair_method, purify=config.purify, device=config.device
            )
        self._lock = threading.Lock()
        self._cache: LRUCache[Hashable, tuple[int, Scanned]] = LRUCache(
            config.cache_mb * MEGA, getsizeof=lambda entry: len(entry[1].base64) + _ENTRY_BYTES
        )
        capacity = config.max_queue
        self._small = Lane(self._scan, threads=config.workers, batch=firewall.batch_size, capacity=capacity)
        self._large = Lane(self._scan, threads=config.workers, batch=1, capacity=capacity // 8)

    def queued(self) -> int:
        return len(self._small) + len(self._large)

    def cache_bytes(self) -> float:
        return self._cache.currsize

    def cached(self, upload: Upload) -> Scanned | None:
        """A PNG serves any budget that it fits; a JPEG depends on the budget that it was made for."""
        with self._lock:
            for budget in (None, upload.budget):
                size, scanned = self._cache.get((self._fingerprint, upload.sha256, budget), (0, None))
                if scanned and size <= upload.budget:
                    return scanned
        return None

    async def scan(self, uploads: Sequence[Upload], pixels: Sequence[int]) -> list[Scanned | BaseException]:
        """A result or an error for each upload. Raises a `Refusal` at once if the queue is full."""
        futures: dict[Hashable, asyncio.Future[Scanned]] = {}
        try:
            for lane in (self._large, self._small):
                small = lane is self._small
                sized = zip(uploads, pixels, strict=True)
                futures |= lane.submit({u.key: u for u, count in sized if (count <= SMALL_PIXELS) == small})
            return await asyncio.gather(*(futures[u.key] for u in uploads), return_exceptions=True)
        finally:
            for future in futures.values():
                future.cancel()

    def close(self) -> None:
        self._small.close()
        self._large.close()

    def _scan(self, uploads: Sequence[Upload]) -> list[Scanned | Exception]:
        files = [self._encode(upload) for upload in uploads]
        verdicts = iter(self._verdicts([file for file in files if isinstance(file, Encoded)]))
        return [
            self._decide(upload, file, next(verdicts)) if isinstance(file, Encoded) else file
            for upload, file in zip(uploads, files, strict=True)
        ]

    def _encode(self, upload: Upload) -> Encoded | ImageError:
        try:
            return encode(load_image(upload.data, limits=self.limits), upload.budget)
        except ImageError as error:
            return type(error)(str(error))  # Without the traceback, which would keep the pixels alive.

    def _verdicts(self, files: Sequence[Encoded]) -> list[Verdict]:
        verdicts = list(self.firewall.scan_many([file.picture for file in files], limits=self.limits))
        for verdict in verdicts:
            if verdict.verdict == "error":  # These pictures are decoded already, so the fault is ours.
                raise DetectorError(verdict.reason)
        return verdicts

    def _decide(self, upload: Upload, file: Encoded, verdict: Verdict) -> Scanned:
        outcome, final = self._act(upload, file, verdict)
        text = "" if outcome == "blocked" else base64.b64encode(final.data).decode()
        scanned = Scanned(verdict, outcome, final.media_type, text)
        budget = None if file.media_type == final.media_type == "image/png" else upload.budget
        if len(text) + _ENTRY_BYTES <= self._cache.maxsize:
            size = max(len(file.data), len(final.data))
            with self._lock:
                self._cache[self._fingerprint, upload.sha256, budget] = size, scanned
        return scanned

    def _act(self, upload: Upload, file: Encoded, verdict: Verdict) -> tuple[Outcome, Encoded]:
        action, purify = self.config.action, self.config.purify
        if upload.sha256 in self._allowlist:
            return ("passed" if verdict.allowed else "allowlisted"), file
        if verdict.allowed and not purify:
            return "passed", file
        wants_repair = verdict.allowed or action == "repair" or (purify and action == "log")
        if wants_repair and (repaired := self._repaired(file, verdict, upload.budget)):
            return ("purified" if verdict.allowed else "repaired"), repaired
        return ("logged" if action == "log" else "blocked"), file

    def _repaired(self, file: Encoded, verdict: Verdict, budget: int) -> Encoded | None:
        """The repaired file, unless it is still flagged."""
        assert self._repairer  # The settings that ask for a repair also load it.
        picture = self._repairer.mend(file.picture, verdict, limits=self.limits).picture
        if picture is None:
            return None
        repaired = encode(picture, budget)
        # `mend` has scanned its result, but a JPEG of that is another picture.
        return repaired if repaired.picture is picture or self._verdicts([repaired])[0].allowed else None
