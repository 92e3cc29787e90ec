"""The scan API and its page. They reveal scores, so they never share a port with the proxy."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from io import BytesIO
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from pixelwall.core.errors import ImageError
from pixelwall.core.verdict import Verdict
from pixelwall.images.frames import peek_sizes
from pixelwall.images.heatmap import overlay
from pixelwall.serving.asgi import Reader, while_connected
from pixelwall.serving.batching import Lane
from pixelwall.serving.gate import Gate, detector_failed
from pixelwall.serving.middleware import STATUS_PATHS, status_response
from pixelwall.serving.refusals import Refusal
from pixelwall.serving.telemetry import Visit

_PAGE_POLICY = (
    "default-src 'none'; img-src blob: data:; connect-src 'self'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
_IMAGE_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}
_ERRORS = {
    400: "The file is not an image that can be read in full.",
    413: "The file is past a limit on bytes or pixels.",
    429: "The queue is full.",
    503: "The detector failed.",
}


class ScanResult(BaseModel):
    verdict: Literal["clean", "adversarial"]
    score: float = Field(description="Higher is more suspect.")
    threshold: float = Field(description="An image of this size is flagged when its score is above this.")
    kind: str | None = Field(description="The kind of attack found, such as `perturbation`.")
    reason: str
    region: tuple[int, int, int, int] | None = Field(description="Left, top, right and bottom, in pixels.")
    sha256: str = Field(description="Of the file, as `--allowlist` takes it.")
    heat_map: str | None = Field(description="A JPEG data URI, if one was asked for.")


class ErrorDetail(BaseModel):
    message: str
    code: str


class ErrorResult(BaseModel):
    error: ErrorDetail


class _Scans:
    """Scans whole files, every frame and reading, as `pixelwall scan` does."""

    def __init__(self, gate: Gate) -> None:
        self.firewall, self.limits, self.config = gate.firewall, gate.scanner.limits, gate.config
        queue, threads = gate.config.max_queue, gate.config.workers
        self.plain = Lane(self._scan, threads=threads, batch=gate.firewall.batch_size, capacity=queue)
        self.explained = Lane(self._explain, threads=1, batch=1, capacity=queue // 8)

    async def run(self, data: bytes, *, heat_map: bool) -> ScanResult:
        async with asyncio.timeout(self.config.scan_timeout):
            digest = await asyncio.to_thread(self._admit, data)
            lane = self.explained if heat_map else self.plain
            verdict, drawn = await lane.submit({digest: data})[digest]
        return ScanResult(**verdict.as_dict(), region=verdict.region, sha256=digest, heat_map=drawn)

    def _admit(self, data: bytes) -> str:
        peek_sizes(data, self.limits)
        return hashlib.sha256(data).hexdigest()

    def _scan(self, batch: Sequence[bytes]) -> list[tuple[Verdict, str | None] | Exception]:
        verdicts = self.firewall.scan_many(batch, limits=self.limits)
        return [ImageError(v.reason) if v.verdict == "error" else (v, None) for v in verdicts]

    def _explain(self, batch: Sequence[bytes]) -> list[tuple[Verdict, str | None] | Exception]:
        verdict, picture, heat = self.firewall.explain(batch[0], limits=self.limits)
        drawn = overlay(picture, heat.float().numpy(), verdict.threshold or 0, verdict.region)
        drawn.save(file := BytesIO(), "JPEG", quality=90, subsampling=0)
        return [(verdict, f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")]


def build_console(gate: Gate) -> FastAPI:
    scans, reader = _Scans(gate), Reader(gate.config)
    html = files("pixelwall.serving").joinpath("page.html").read_text("utf-8")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        scans.plain.close()
        scans.explained.close()

    app = FastAPI(title="Pixelwall", version="1", redoc_url=None, lifespan=lifespan)

    @app.post(
        "/scan",
        response_model=ScanResult,
        responses={status: {"model": ErrorResult, "description": text} for status, text in _ERRORS.items()},
        openapi_extra={"requestBody": _IMAGE_BODY},
    )
    async def scan(
        request: Request, heat_map: Annotated[bool, Query(description="Also draw the evidence.")] = False
    ) -> ScanResult | Response:
        """Scan the image file that is the request's body. Trust the image only if `verdict` is `clean`."""
        visit = Visit("POST /scan", "openai", images_found=1)
        try:
            with reader.holding(request):
                data = await reader.read(request)
                result = await while_connected(request.receive, scans.run(data, heat_map=heat_map))
        except ClientDisconnect:
            gate.telemetry.record(visit, "client_left")
            return Response(status_code=400)
        except Exception as error:
            refusal = Refusal.of_image(error) if isinstance(error, ImageError) else error
            refusal = refusal if isinstance(refusal, Refusal) else detector_failed(refusal, visit)
            gate.telemetry.record(visit, refusal)
            return refusal.response("openai", visit.id)
        outcome = "passed" if result.verdict == "clean" else "logged"
        visit.images.append({"outcome": outcome, "cached": False} | result.model_dump(exclude={"heat_map"}))
        gate.telemetry.record(visit, "scanned")
        return result

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers={"content-security-policy": _PAGE_POLICY})

    async def status(request: Request) -> Response:
        return await status_response(gate, request.scope["path"])

    for path in STATUS_PATHS:
        app.add_route(path, status)
    return app
