"""What an operator sees: Prometheus metrics and the audit log."""

import json
import logging
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pixelwall.serving.refusals import Dialect, Refusal, excerpt

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass
class Visit:
    """What is known about one request. It holds no headers, prompts, URLs or pixels."""

    route: str
    api: Dialect
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=time.perf_counter)
    images_found: int = 0
    images: list[dict[str, Any]] = field(default_factory=list)


class Telemetry:
    def __init__(self, detector: str, audit_log: Path | None) -> None:
        self.detector = detector
        # A handler of its own, so that a host's logging setup can neither silence nor reformat the log.
        self._audit = WatchedFileHandler(audit_log) if audit_log else logging.StreamHandler(sys.stdout)
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "pixelwall_requests", "Requests, by what became of them.", ["api", "outcome"], registry=registry
        )
        self._images = Counter(
            "pixelwall_images", "Images, by what became of them.", ["outcome", "cached"], registry=registry
        )
        self._delay = Histogram(
            "pixelwall_inspection_seconds",
            "From a request's first byte to the decision.",
            ["content"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.upstream_failures = Counter(
            "pixelwall_upstream_failures", "Answers that the upstream did not give or end.", registry=registry
        )

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(f"pixelwall_{name}", description, registry=self.registry).set_function(read)

    def record(self, visit: Visit, outcome: Refusal | str) -> None:
        """Count a request, and log it if it held images or was refused."""
        seconds = time.perf_counter() - visit.started
        refusal = outcome if isinstance(outcome, Refusal) else None
        name = refusal.cause.name.lower() if refusal else str(outcome)
        self._requests.labels(visit.api, name).inc()
        self._delay.labels("images" if visit.images_found else "text").observe(seconds)
        for image in visit.images:
            self._images.labels(image["outcome"], str(image["cached"]).lower()).inc()
        if not refusal and not visit.images_found:
            return
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": visit.id,
            "route": excerpt(visit.route),
            "outcome": name,
            "error": refusal and str(refusal),
            "milliseconds": round(seconds * 1000, 1),
            "detector": self.detector,
            "images_found": visit.images_found,
            "images": visit.images,
        }
        self._audit.handle(logging.makeLogRecord({"msg": json.dumps(line)}))

    def close(self) -> None:
        self._audit.close()
