"""What an operator can set. Each field is a flag, a `PIXELWALL_*` variable and a LiteLLM parameter."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, field_validator

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings, describe_invalid

MEGA = 1_000_000
Action = Literal["block", "repair", "log"]

_HOST = re.compile(r"((\*\.)?[\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")


class Config(Settings):
    """How requests are inspected."""

    detector: Path | None = Field(None, description="A detector folder. Default: the shipped detector.")
    device: str | None = Field(None, description="cpu, cuda or cuda:N. Default: the GPU if there is one.")
    action: Action = Field("block", description="What happens to a request with a flagged image.")
    purify: bool = Field(False, description="Also repair the images that are not flagged.")
    repair_method: str | None = Field(None, description="As `pixelwall repair --method`.")
    keyed: bool = Field(True, description="Take one more look at each image, from an angle set by a secret.")
    secret_file: Path | None = Field(
        None,
        description="Holds the secret; made if missing. Default: PIXELWALL_SECRET, else the user's file.",
    )
    block_code: str = Field("content_policy_violation", description="The error code of a block.")
    allow_host: tuple[str, ...] = Field(
        (), description="Fetch image URLs from this HOST, HOST:PORT or *.DOMAIN. Repeatable."
    )
    allow_field: tuple[str, ...] = Field(
        (), description="Pass this field, part type or tool type on unscanned. Repeatable."
    )
    allow_route: tuple[str, ...] = Field(
        (), description="Also serve this path. Its JSON body is inspected like any other. Repeatable."
    )
    allowlist: Path | None = Field(None, description="`sha256sum` output for images that pass if flagged.")
    audit_log: Path | None = Field(None, description="Append the audit log here. Default: standard output.")

    max_body_mb: float = Field(64, gt=0, description="Size of a request, and of what it has fetched.")
    max_depth: int = Field(64, gt=0, le=200, description="Nesting of a request's JSON.")
    max_images: int = Field(100, gt=0, description="Images in a request.")
    max_megapixels: float = Field(64, gt=0, description="Pixels in an image, over all its frames.")
    max_request_megapixels: float = Field(256, gt=0, description="Pixels that a request may have scanned.")
    max_queue: int = Field(256, gt=0, description="Images waiting for a scan; past this, 429.")
    read_timeout: float = Field(60, gt=0, description="Seconds for a client to send its request.")
    scan_timeout: float = Field(120, gt=0, description="Seconds for a request's scans; past this, 503.")
    fetch_timeout: float = Field(10, gt=0, description="Seconds to fetch a request's image URLs.")
    max_redirects: int = Field(3, ge=0, description="Redirects followed for an image URL.")
    # The defaults are Anthropic's limits, the tightest among the common upstreams.
    upstream_image_mb: float = Field(5, gt=0, description="The upstream's limit on one image, as base64.")
    upstream_body_mb: float = Field(32, gt=0, description="The upstream's limit on a request.")
    cache_mb: float = Field(256, ge=0, description="Memory for verdicts and re-encoded images.")
    workers: int = Field(2, gt=0, description="Threads that decode and scan images.")

    @field_validator("allow_host", "allow_field", "allow_route", mode="before")
    @classmethod
    def _split(cls, value: Any) -> tuple[str, ...]:
        entries = [value] if isinstance(value, str) else value or ()
        return tuple(name for entry in entries for name in str(entry).replace(",", " ").split())

    @field_validator("allow_host")
    @classmethod
    def _hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not _HOST.fullmatch(host.lower()):
                raise ValueError(f"{host!r} is not a HOST, HOST:PORT or *.DOMAIN")
        return tuple(host.lower() for host in hosts)

    @field_validator("allow_route")
    @classmethod
    def _routes(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        for path in paths:
            if not path.startswith("/"):
                raise ValueError(f"{path!r} is not a path such as /v1/rerank")
        return paths

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """Settings from `PIXELWALL_*` variables, under those given by name."""
        found = {name: os.environ.get(variable_name(name)) for name in cls.model_fields}
        try:
            return cls.model_validate({name: value for name, value in found.items() if value} | overrides)
        except ValidationError as error:
            raise UsageError(f"bad setting: {describe_invalid(error)}") from error


class ServerConfig(Config):
    """What `pixelwall serve` adds."""

    upstream: str | None = Field(
        None, description="The model server's root URL. Without it, only the scan page and API are served."
    )
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8080, ge=0, lt=2**16, description="The port to listen on.")
    admin_host: str = Field("127.0.0.1", description="The address of --admin-port.")
    admin_port: int | None = Field(
        None, ge=0, lt=2**16, description="Serve the scan page and API, which reveal scores, on this port."
    )
    upstream_timeout: float = Field(600, gt=0, description="Seconds that the upstream may stay silent.")
    shutdown_timeout: int = Field(30, ge=0, description="Seconds that open requests get after SIGTERM.")

    @field_validator("upstream")
    @classmethod
    def _root(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if not re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", url) or urlsplit(url).port == 0:
            raise ValueError("expected a URL such as http://127.0.0.1:8000, with no password or query")
        # People paste their client's base_url, and every route already brings its own /v1.
        return url.rstrip("/").removesuffix("/v1")


def variable_name(field: str) -> str:
    return f"PIXELWALL_{field.upper()}"


def read_allowlist(path: Path) -> frozenset[str]:
    """The SHA-256 that begins each line. Blank lines and those that begin with # are skipped."""
    digests = set()
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if found := re.match(r"\s*\\?([0-9a-f]{64})(?![0-9a-z])", line.lower()):
            digests.add(found[1])
        elif line.strip() and not line.lstrip().startswith("#"):
            raise UsageError(f"{path}, line {number}: expected a SHA-256 in UTF-8, as `sha256sum` prints it")
    return frozenset(digests)
