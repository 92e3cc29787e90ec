"""What the serving benchmarks share: servers on loopback, and requests. Run alone, it is the upstream."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import aiohttp
import uvicorn
from starlette.types import Receive, Scope, Send

from pixelwall.images.manifest import read_manifest

CHAT = "/v1/chat/completions"
HEADERS = {"content-type": "application/json", "authorization": "Bearer sk-benchmark"}
CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hello"}}
ANSWER = json.dumps({"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [CHOICE]})


def request(image: bytes | None = None, *, stream: bool = False) -> bytes:
    content: list[dict] = [{"type": "text", "text": "Describe this in one sentence."}]
    if image is not None:
        url = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    return json.dumps(
        {"stream": stream, "model": "m", "messages": [{"role": "user", "content": content}]}
    ).encode()


def post(connection: HTTPConnection, path: str, body: bytes, headers: dict[str, str] = HEADERS) -> None:
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise SystemExit(f"{response.status}: {answer!r}")


async def post_all(port: int, bodies: list[bytes], clients: int) -> None:
    async def send(body: bytes) -> None:
        async with session.post(CHAT, data=body, headers=HEADERS) as response:
            await response.read()
            if response.status != 200 and response.headers["x-pixelwall-code"] != "content_policy_violation":
                raise SystemExit(f"{response.status}: {await response.text()}")

    connector = aiohttp.TCPConnector(limit=clients)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        await asyncio.gather(*map(send, bodies))


def files(data: Path, folder: str, count: int) -> list[bytes]:
    paths = [row.path for row in read_manifest(data / "manifest.csv") if row.path.parent.match(folder)]
    return [path.read_bytes() for path in paths[:count]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command: list, port: int, path: str, env: dict | None = None) -> Iterator[subprocess.Popen]:
    """A server process, once it answers on `path`."""
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, env=env)
    try:
        deadline = time.monotonic() + 300
        while not _answers(port, path):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command} did not start")
            time.sleep(0.1)
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def mock_upstream(port: int) -> Iterator[subprocess.Popen]:
    with running([sys.executable, __file__, port], port, "/health") as process:
        yield process


@contextmanager
def pixelwall(port: int, upstream_port: int, *options: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "pixelwall", "serve", "--port", port, *options]
    with running([*command, "--upstream", f"http://127.0.0.1:{upstream_port}"], port, "/readyz") as process:
        yield process


@contextmanager
def litellm(python: str, port: int, upstream_port: int) -> Iterator[subprocess.Popen]:
    """LiteLLM's proxy, from a Python that has `litellm[proxy]`."""
    model = {"model": "openai/m", "api_base": f"http://127.0.0.1:{upstream_port}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "m", "litellm_params": model}],
        "general_settings": {"master_key": HEADERS["authorization"].split()[1]},
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.yaml")).write_text(json.dumps(config))
        options = ["--host", "127.0.0.1", "--port", port, "--config", file]
        command = [python, "-c", "from litellm import run_server; run_server()", *options]
        env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        with running(command, port, "/health/liveliness", env) as process:
            yield process


def _answers(port: int, path: str) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


async def _model(scope: Scope, receive: Receive, send: Send) -> None:
    """Reads a request without parsing it, so that what is timed is the proxy."""
    message = await receive()
    stream = message.get("body", b"").replace(b" ", b"", 1).startswith(b'{"stream":true')
    while message.get("more_body"):
        message = await receive()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(ANSWER))]
    headers = [(b"content-type", b"text/event-stream")] if stream else headers
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for _ in range(10 * stream):
        await send({"type": "http.response.body", "body": b'data: {"choices": []}\n\n', "more_body": True})
        await asyncio.sleep(0.05)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n" if stream else ANSWER.encode()})


if __name__ == "__main__":
    uvicorn.run(_model, port=int(sys.argv[1]), lifespan="off", log_level="error")
