"""Real servers on loopback, for the tests to stand the firewall between."""

import asyncio
import json
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

import httpx
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from pixelwall.serving.server import bind

CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hello"}}
COMMON = {"id": "1", "model": "m", "created": 1}
ANSWERS = {
    "/v1/chat/completions": {**COMMON, "object": "chat.completion", "choices": [CHOICE]},
    "/v1/responses": {**COMMON, "object": "response", "created_at": 1, "status": "completed", "output": []},
    "/v1/messages": {
        **COMMON,
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": "hello"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    },
    "/v1/models": {"object": "list", "data": [{"id": "m"}]},
    "/v1/embeddings": {"object": "list", "data": [{"index": 0, "embedding": [0.5]}]},
    "/api/chat": {"message": CHOICE["message"]},
    "/api/generate": {"response": "hello"},
    "/api/embed": {"embeddings": [[0.5]]},
    "/api/tags": {"models": [{"model": "m"}]},
    "/api/show": {"model_info": {}},
}


@dataclass
class Received:
    method: str
    path: str
    query: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


class Recorder:
    """An ASGI application that keeps every request. `respond`, if set, answers in its place."""

    def __init__(self):
        self.url = ""
        self.reset()

    def reset(self):
        self.received, self.respond = [], None

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        path, query = scope["path"], scope["query_string"].decode()
        self.received.append(
            Received(request.method, path, query, dict(request.headers), await request.body())
        )
        response = self.respond(request) if self.respond else JSONResponse(ANSWERS.get(path, {}))
        await response(scope, receive, send)


class HeldStream:
    """An answer that sends one event, and then waits to be released."""

    def __init__(self, event, media_type, *, then_fail=False):
        self.event, self.media_type, self.then_fail = event, media_type, then_fail
        self.release, self.ended = threading.Event(), threading.Event()

    def __call__(self, request):
        return StreamingResponse(self.events(), media_type=self.media_type)

    async def events(self):
        try:
            yield self.event
            async with asyncio.timeout(20):
                while not self.release.is_set():
                    await asyncio.sleep(0.005)
            if self.then_fail:
                raise ConnectionError("the model server crashed")
            yield self.event
        finally:
            self.ended.set()


@contextmanager
def serving(app):
    """The URL of `app`, served from a thread."""
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True


def free_port():
    with bind("127.0.0.1", 0) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, ready_url, log, env=None):
    """A server process, once `ready_url` answers."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)

    def answers():
        assert process.poll() is None, log.read_text()
        try:
            return http.get(ready_url).status_code == 200
        except httpx.TransportError:
            return False

    try:
        wait_until(answers, seconds=300, pause=0.1)
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, seconds=20, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


def saved(picture, format="PNG", **options):
    picture.save(file := BytesIO(), format, **options)
    return file.getvalue()


http = httpx.Client(timeout=120, trust_env=False)
