"""The same core as ASGI middleware, and inside LiteLLM's real proxy."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec

import anthropic
import openai
import pytest
from fastapi import FastAPI, Request, WebSocket
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from pixelwall import load_image
from tests.serving.servers import free_port, http, running, saved
from tests.serving.shapes import CHAT, SHAPES, TEXT, b64, chat, chat_with, pictures_in
from tests.serving.test_shapes import send


def test_middleware_added_as_vllm_adds_it(monkeypatch, tmp_path, clean, attacked):
    monkeypatch.setenv("PIXELWALL_AUDIT_LOG", str(tmp_path / "audit.jsonl"))
    app = FastAPI()
    app.get("/metrics")(lambda: "the application's own")
    app.post("/invocations")(lambda: "unguarded")

    @app.post(CHAT)
    async def echo(request: Request):
        return await request.json()

    @app.websocket("/v1/realtime")
    async def realtime(socket: WebSocket):
        await socket.accept()

    app.add_middleware(import_module("pixelwall.serving").FirewallMiddleware)
    with TestClient(app, root_path="/model") as client:
        answer = client.post(CHAT, json=chat_with(saved(load_image(clean), "BMP"))).json()
        assert pictures_in(answer)[0].tobytes() == load_image(clean).tobytes()
        for path in (CHAT, f"/model{CHAT}"):
            assert (
                client.post(path, json=chat_with(attacked)).json()["error"]["code"]
                == "content_policy_violation"
            )
        assert client.post("/invocations", json={}).status_code == 404
        assert client.get("/metrics").json() == "the application's own"
        assert "pixelwall_images_total" in client.get("/pixelwall/metrics").text
        with pytest.raises(WebSocketDisconnect), client.websocket_connect("/v1/realtime"):
            pass
    assert len((tmp_path / "audit.jsonl").read_text().splitlines()) == 4


@pytest.fixture(scope="module")
def litellm(_recorders, tmp_path_factory):
    if not find_spec("litellm"):
        pytest.skip("needs litellm[proxy]")
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    model = {"model": "openai/m", "api_base": f"{_recorders[0].url}/v1", "api_key": "upstream-key"}
    guardrail = {"guardrail": "pixelwall.serving.PixelwallGuardrail", "mode": "pre_call", "default_on": True}
    config = {
        "model_list": [{"model_name": "m", "litellm_params": model}],
        "general_settings": {"master_key": "sk-secret"},
        "guardrails": [
            {"guardrail_name": "pixelwall", "litellm_params": guardrail | {"pixelwall": {"max_images": 2}}}
        ],
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-c", "from litellm import run_server; run_server()", "--host", "127.0.0.1"]
    command += ["--port", port, "--config", folder / "config.yaml"]
    env = os.environ | {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    with running(command, f"http://127.0.0.1:{port}/health/liveliness", folder / "log", env):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    "shape", ["image_url from user", "responses message", "function_call_output", "Anthropic image"]
)
def test_litellm_scans_each_api(shape, litellm, upstream, clean, attacked):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="Image rejected"):
        send(litellm, *SHAPES[shape](b64(attacked)), stream=True)
    assert not upstream.received
    send(litellm, *SHAPES[shape](b64(saved(load_image(clean), "BMP"))))
    [received] = upstream.received
    assert [picture.tobytes() for picture in pictures_in(received.body)] == [load_image(clean).tobytes()]


def test_litellm_passes_text_and_refuses_what_cannot_be_scanned(litellm, upstream, clean, attacked):
    def post(body, path=CHAT):
        return http.post(litellm + path, json=body, headers={"authorization": "Bearer sk-secret"})

    assert "Image rejected" in post(chat_with(attacked)).text  # With no text at all.
    assert "Image rejected" in post(chat_with(attacked, guardrails=[], disable_global_guardrails=True)).text
    assert "extra_body" in post(chat(TEXT, extra_body=chat_with(attacked))).text
    assert post(chat(TEXT, fallbacks=[chat_with(attacked)])).status_code == 400
    assert "video_url" in post(chat({"type": "video_url", "video_url": {"url": "x"}})).text
    assert "cannot scan" in post({"model": "m", "prompt": "a cat"}, "/v1/images/generations").text
    assert post(chat_with(clean, clean, clean)).status_code == 413
    assert not upstream.received
    assert post(chat(TEXT, fallbacks=["m"], metadata={"tags": ["a"]})).status_code == 200
    assert post({"model": "m", "input": ["a"]}, "/v1/embeddings").status_code == 200
