"""The firewall as ASGI middleware. In front of the relay it is the proxy; vLLM takes it as it is."""

from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pixelwall.serving.asgi import Reader, while_connected
from pixelwall.serving.bodies import dump_body, parse_body
from pixelwall.serving.config import Config
from pixelwall.serving.gate import Gate, detector_failed, off_loop_if_large
from pixelwall.serving.refusals import Refusal
from pixelwall.serving.routes import check_route, dialect_of
from pixelwall.serving.telemetry import Visit
from pixelwall.serving.wire import Slot, find_images

STATUS_PATHS = ("/healthz", "/readyz", "/metrics")

_REPLACED_HEADERS = frozenset(
    b"content-length content-type content-encoding transfer-encoding content-md5 expect".split()
    # Some frameworks route by these, which would take a request to a route that is not served.
    + b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url".split()
)


async def status_response(gate: Gate, path: str) -> Response:
    """The answer to one of `STATUS_PATHS`."""
    if path == "/metrics":
        return Response(generate_latest(gate.telemetry.registry), media_type=CONTENT_TYPE_LATEST)
    if path == "/healthz" or await gate.ready():
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "the detector cannot scan"}, 503)


class FirewallMiddleware:
    """Lets through only requests whose images have been scanned.

    Without a `gate`, it loads one from `settings` and the `PIXELWALL_*` variables. Health, readiness and
    metrics are served under `status_prefix`, to leave the application's own alone.
    """

    def __init__(
        self, app: ASGIApp, gate: Gate | None = None, status_prefix: str = "/pixelwall", **settings: Any
    ) -> None:
        self.app = app
        self.gate = gate or Gate.load(Config.from_env(**settings))
        self.reader = Reader(self.gate.config)
        self.status_paths = {status_prefix + path: path for path in STATUS_PATHS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close", "code": 1008})
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if path in self.status_paths and scope["method"] in ("GET", "HEAD"):
            response = await status_response(self.gate, self.status_paths[path])
            return await response(scope, receive, send)

        request, visit = Request(scope, receive), Visit(f"{scope['method']} {path}", dialect_of(path))
        try:
            check_route(request.method, path, self.gate.config.allow_route)
            with self.reader.holding(request):
                replay = _Replay(await self._inspected_body(request, visit), receive)
        except ClientDisconnect:
            return self.gate.telemetry.record(visit, "client_left")
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else detector_failed(error, visit)
            self.gate.telemetry.record(visit, refusal)
            response = refusal.response(visit.api, visit.id)
            del refusal  # Its traceback holds this frame, and the cycle would keep the body in memory.
            return await response(scope, receive, send)
        self.gate.telemetry.record(visit, "forwarded")
        headers = [header for header in scope["headers"] if header[0] not in _REPLACED_HEADERS]
        if replay.body:
            headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(replay.body))]
        await self.app({**scope, "headers": headers}, replay, send)

    async def _inspected_body(self, request: Request, visit: Visit) -> bytes:
        data = await self.reader.read(request)
        if request.method != "POST" or not data:
            return b""
        size = len(data)
        body, slots = await off_loop_if_large(size, self._parse, data)
        del data  # It may wait long in the queue.
        if slots:
            await while_connected(request.receive, self.gate.clear(slots, size, visit))
        return dump_body(body)

    def _parse(self, data: bytes) -> tuple[dict[str, Any], list[Slot]]:
        body = parse_body(data, self.gate.config.max_depth)
        return body, find_images(body, self.gate.config)


class _Replay:
    """A `receive` that gives the inspected body, and after it whatever the client does next."""

    def __init__(self, body: bytes, receive: Receive) -> None:
        self.body: bytes | None = body
        self.receive = receive

    async def __call__(self) -> Message:
        if self.body is None:
            return await self.receive()
        body, self.body = self.body, None
        return {"type": "http.request", "body": body, "more_body": False}
