"""Why a request was not forwarded, in the words of each API."""

import json
from enum import Enum
from typing import Any, Literal

from starlette.responses import Response

from pixelwall.core.errors import ImageError, ImageTooLargeError, PixelwallError

Dialect = Literal["openai", "anthropic", "ollama"]


class Cause(Enum):
    """An error code and its HTTP status. The SDKs retry 408, 429 and 5xx, and nothing else."""

    BLOCKED = "content_policy_violation", 400
    UNDECODABLE = "invalid_image", 400
    UNSUPPORTED = "unsupported_content", 400
    MALFORMED = "invalid_request", 400
    HOST_NOT_ALLOWED = "image_host_not_allowed", 400
    FETCH_FAILED = "image_fetch_failed", 400
    UNKNOWN_ROUTE = "unsupported_route", 404
    SLOW_CLIENT = "request_timeout", 408
    TOO_LARGE = "request_too_large", 413
    BUSY = "scan_queue_full", 429
    UPSTREAM_FAILED = "upstream_failed", 502
    DETECTOR_FAILED = "detector_unavailable", 503
    UPSTREAM_SILENT = "upstream_timeout", 504


_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


class Refusal(PixelwallError):
    """The client sees all of this, so it never holds a score. `param` is a place in the request."""

    def __init__(self, cause: Cause, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.cause, self.param = cause, param
        self.code: str = code or cause.value[0]
        self.status: int = cause.value[1]

    @classmethod
    def of_image(cls, error: ImageError, param: str | None = None) -> Refusal:
        cause = Cause.TOO_LARGE if isinstance(error, ImageTooLargeError) else Cause.UNDECODABLE
        return cls(cause, f"the image cannot be scanned: {error}", param)

    def payload(self, dialect: Dialect) -> dict[str, Any]:
        if dialect == "ollama":
            return {"error": str(self)}
        if dialect == "anthropic":
            kind = "api_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status)
            return {"type": "error", "error": {"type": kind or "invalid_request_error", "message": str(self)}}
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, dialect: Dialect, request_id: str | None = None) -> Response:
        headers = {"x-pixelwall-code": self.code}
        if request_id:
            headers["x-pixelwall-id"] = request_id
        if self.status in (429, 503):
            headers["retry-after"] = "1"
        return Response(json.dumps(self.payload(dialect)), self.status, headers, "application/json")


def excerpt(text: object) -> str:
    """Enough of a client's word to name it, and too little to carry an image into a log."""
    text = str(text)
    return text if len(text) <= 60 else text[:60] + "..."
