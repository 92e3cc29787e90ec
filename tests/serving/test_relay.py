"""Answers, on their way back from the upstream."""

import gzip
import json

import anthropic
import httpx
import ollama
import openai
import pytest
from starlette.responses import RedirectResponse, Response, StreamingResponse

from pixelwall.serving.server import bind
from tests.serving.servers import HeldStream, http, wait_until
from tests.serving.shapes import CHAT, MESSAGES, RESPONSES, TEXT, chat
from tests.serving.test_shapes import send

SSE = "text/event-stream"
DELTA = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}}
STREAMS = {
    CHAT: (chat(TEXT), 'data: {"choices": []}\n\n', SSE),
    RESPONSES: ({"model": "m", "input": "?"}, 'data: {"type": "response.output_text.delta"}\n\n', SSE),
    MESSAGES: (chat(TEXT, max_tokens=5), f"event: content_block_delta\ndata: {json.dumps(DELTA)}\n\n", SSE),
    "/api/generate": ({"model": "m"}, '{"response": "hi"}\n', "application/x-ndjson"),
}


@pytest.mark.parametrize("path", STREAMS)
def test_an_event_arrives_while_the_stream_is_open(path, proxy, upstream):
    upstream.respond = stream = HeldStream(*STREAMS[path][1:])
    events = iter(send(proxy.url, path, STREAMS[path][0], stream=True))
    next(events)
    assert not stream.ended.is_set()
    stream.release.set()
    assert len(list(events)) == 1


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_breaks_off_raises_in_the_sdk(path, proxy, upstream):
    upstream.respond = stream = HeldStream(*STREAMS[path][1:], then_fail=True)
    events = iter(send(proxy.url, path, STREAMS[path][0], stream=True))
    next(events)
    stream.release.set()
    with pytest.raises((openai.APIError, anthropic.APIError, ollama.ResponseError), match="broke off"):
        list(events)


def test_any_other_answer_that_breaks_off_cannot_pass_for_whole(proxy, upstream):
    upstream.respond = stream = HeldStream("{", "application/json", then_fail=True)
    stream.release.set()
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.post(chat(TEXT))
    upstream.respond = lambda request: StreamingResponse(stream.events(), headers={"content-length": "9"})
    assert proxy.post(chat(TEXT)).status_code == 502


def test_leaving_cancels_the_upstreams_stream(proxy, upstream):
    upstream.respond = stream = HeldStream(*STREAMS[CHAT][1:])
    with http.stream("POST", proxy.url + CHAT, json=chat(TEXT)) as response:
        next(response.iter_raw())
    assert stream.ended.wait(10)


def test_leaving_or_a_timeout_cancels_an_answer_that_has_not_begun(start, proxy, upstream):
    cancelled = []

    async def silent(scope, receive, send):
        cancelled.append(await receive())

    upstream.respond = lambda request: silent
    with pytest.raises(httpx.ReadTimeout):
        proxy.post(chat(TEXT), timeout=httpx.Timeout(20, read=0.3))
    wait_until(lambda: cancelled)
    assert start(upstream_timeout=0.1).post(chat(TEXT)).status_code == 504


def test_status_headers_and_encoding_come_back_and_cookies_are_not_kept(start, upstream):
    proxy = start(upstream=upstream.url.replace("127.0.0.1", "localhost") + "/v1/")
    headers = {"content-encoding": "gzip", "retry-after": "7", "set-cookie": "session=ann"}
    upstream.respond = lambda request: Response(gzip.compress(b"slow down"), 429, headers)
    for _ in range(2):
        response = httpx.post(proxy.url + CHAT, json=chat(TEXT), trust_env=False)
        assert (response.status_code, response.text) == (429, "slow down")
        assert headers.items() <= dict(response.headers).items()
    assert upstream.received[1].path == CHAT
    assert "cookie" not in upstream.received[1].headers


def test_a_redirect_cannot_lead_the_client_around_the_firewall(proxy, upstream):
    upstream.respond = lambda request: RedirectResponse(upstream.url + CHAT, 307)
    assert proxy.post(chat(TEXT), follow_redirects=True).status_code == 502
    assert len(upstream.received) == 1


def test_an_upstream_that_is_down_gives_502_in_each_shape(start):
    with bind("127.0.0.1", 0) as deaf:
        proxy = start(upstream=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        gpt, claude, llama = (proxy.post({}, path) for path in (CHAT, MESSAGES, "/api/chat"))
    assert {gpt.status_code, claude.status_code, llama.status_code} == {502}
    assert (gpt.json()["error"]["code"], claude.json()["error"]["type"]) == ("upstream_failed", "api_error")
    assert "cannot be reached" in llama.json()["error"]
    assert proxy.metric("pixelwall_upstream_failures_total") == 3
