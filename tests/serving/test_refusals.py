"""What cannot be scanned is refused by name, and never arrives."""

import gzip
import socket
from http.client import HTTPConnection

import pytest
from PIL import Image

from pixelwall import load_image
from tests.serving.servers import http, saved
from tests.serving.shapes import (
    CHAT,
    TEXT,
    b64,
    block,
    chat,
    chat_with,
    in_messages,
    in_responses,
    uri,
    url_part,
)


def field(**fields):
    return CHAT, chat(TEXT, **fields)


def part(**fields):
    return CHAT, chat(fields)


def ollama(**fields):
    return "/api/chat", {"model": "m", "messages": [{"role": "user", "content": "?", **fields}]}


UNSCANNABLE = [
    ("chat_template_kwargs.images", field(chat_template_kwargs={"images": ["x"]})),
    ("processor_kwargs", field(chat_template_kwargs={"processor_kwargs": {"images": ["x"]}})),
    ("do_resize", field(chat_template_kwargs={"do_resize": False})),
    ("media_io_kwargs", field(media_io_kwargs={"image": {"rgba_background_color": [0, 0, 0]}})),
    ("mm_processor_kwargs", field(mm_processor_kwargs={"max_pixels": 9})),
    ("prompt_embeds", ("/v1/completions", {"prompt_embeds": "x"})),
    ("next_years_field", field(next_years_field={"pixels": [1, 2]})),
    ("uuid", part(type="image_url", image_url=None, uuid="cached")),
    ("uuid", part(type="text", text="?", uuid="cached")),
    ("image_embeds", part(type="image_embeds", image_embeds="x")),
    ("image_embeds", part(image_embeds={"image_grid_thw": "x"})),
    ("prompt_embeds", part(type="prompt_embeds", data="x")),
    ("video_embeds", part(type="text", video_embeds="x")),
    ("image_pil", part(image_pil="x")),
    ("video_url", part(type="video_url", video_url={"url": "data:video/jpeg;base64,A,B"})),
    ("input_audio", part(type="input_audio", input_audio={"data": "x", "format": "wav"})),
    ("file", part(type="file", file={"file_data": "x"})),
    ("path", part(type="image", path="/photos/a.png")),
    ("hologram", part(type="hologram")),
    ("text", part(type="text", text=[url_part("x")])),
    ("input_file", in_responses({"role": "user", "content": [{"type": "input_file", "file_data": "x"}]})),
    ("document", in_messages({"type": "document", "source": {"type": "content", "content": [block("x")]}})),
    ("file_id", in_responses({"type": "input_image", "file_id": "f"})),
    ("file_id", in_messages({"type": "image", "source": {"type": "file", "file_id": "f"}})),
    ("item_reference", in_responses({"type": "item_reference", "id": "i"})),
    ("item_reference", in_responses({"id": "i"})),
    ("id", in_responses({"type": "image_generation_call", "id": "i", "result": None})),
    ("previous_response_id", ("/v1/responses", {"input": "?", "previous_response_id": "r"})),
    ("conversation", ("/v1/responses", {"input": "?", "conversation": {"id": "c"}})),
    ("code_interpreter", ("/v1/responses", {"tools": [{"type": "code_interpreter", "container": "c"}]})),
    ("image_generation", ("/v1/responses", {"tools": [{"type": "image_generation"}]})),
    ("input", ("/v1/embeddings", {"input": ["text", uri("x")]})),
    ("Images", ollama(Images=["x"])),
    ("image\u017f", ollama(**{"image\u017f": ["x"]})),
    ("MESSAGES", ("/api/chat", {"MESSAGES": []})),
    ("images[0]", ollama(images=[[137, 80, 78, 71]])),
    ("images", ollama(images="x")),
]


@pytest.mark.parametrize(("name", "case"), UNSCANNABLE, ids=[name for name, _ in UNSCANNABLE])
def test_unscannable_content(name, case, proxy, upstream):
    response = proxy.post(case[1], case[0])
    assert (response.status_code, response.headers["x-pixelwall-code"]) == (400, "unsupported_content")
    assert name in str(response.json()["error"])
    assert not upstream.received


def test_an_operator_can_allow_fields_and_routes_and_images_are_still_scanned(start, upstream, attacked):
    proxy = start(allow_field=["previous_response_id,input_audio", "file_id"], allow_route=["/pooling"])
    audio, stored = {"type": "input_audio", "input_audio": {"data": "x"}}, {"type": "file", "file_id": "f"}
    body = chat(audio, {"type": "image", "source": stored}, previous_response_id="r")
    assert proxy.post(body, "/pooling").status_code == 200
    assert proxy.post(chat_with(attacked), "/pooling").status_code == 400
    assert proxy.post(chat(audio | {"image_url": uri(b64(attacked))})).status_code == 400
    for disguised in ({"images": [b64(attacked)]}, {"Images": [b64(attacked)]}, {"image_embeds": "x"}):
        assert proxy.post({"messages": [audio | {"role": "user"} | disguised]}).status_code == 400
    assert proxy.post({"documents": chat_with(attacked)["messages"]}, "/pooling").status_code == 400
    assert [received.body for received in upstream.received] == [body]


@pytest.mark.parametrize(
    "route",
    [
        *(
            f"POST /{name}"
            for name in ["invocations", "pooling", "classify", "score", "rerank", "load_model"]
        ),
        *(
            f"POST /v1/{name}"
            for name in ["systemone", "files", "images/edits", "batches", "messages/batches"]
        ),
        *(f"POST /api/{name}" for name in ["create", "pull", "blobs/sha256:0"]),
        "POST /vllm/v1/chat/completions",
        "POST /v1/chat/completions/",
        "POST /v1/chat/completions/../../../invocations",
        "POST /v1/responses/%2e%2e/cancel",
        "POST /scan",
        "PUT /v1/chat/completions",
        "GET /v1/models/../../admin",
        "GET /v1/realtime",
        "GET /docs",
    ],
)
def test_other_routes(route, proxy, upstream):
    connection = HTTPConnection(proxy.url.removeprefix("http://"))  # It sends a path as it is given.
    connection.request(*route.split(), body="{}")
    response = connection.getresponse()
    assert response.status == 404
    assert route.replace("%2e", ".") in response.read().decode()
    assert not upstream.received
    connection.close()


def test_nothing_rides_along_on_an_allowed_route(proxy, upstream, attacked):
    override = {"x-http-method-override": "POST", "x-original-url": "/invocations", "upgrade": "websocket"}
    assert http.request(
        "GET", f"{proxy.url}/v1/models", json=chat_with(attacked), headers=override
    ).is_success
    [received] = upstream.received
    assert not received.raw
    assert not override.keys() & received.headers.keys()


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("Content-Encoding gzip", {"content": gzip.compress(b"{}"), "headers": {"content-encoding": "gzip"}}),
        ("multipart", {"files": {"image": b"x"}}),
        ("'images' appears twice", {"content": '{"images": ["x"], "images": []}'}),
        ("'images' appears twice", {"content": '{"images": ["x"], "\\u0069mages": []}'}),
        ("not valid JSON", {"content": '{"model": "m"} {"images": ["x"]}'}),
        ("not valid JSON", {"content": b'{"model": "\xff"}'}),
        ("not a finite number", {"content": '{"top_p": NaN}'}),
        ("not a finite number", {"content": '{"top_p": 1e999}'}),
        ("JSON object", {"content": "[]"}),
        ("nested", {"content": '{"tools":' + "[" * 64 + "]" * 64 + "}"}),
        ("nested", {"content": "[" * 100_000}),
    ],
)
def test_bodies_that_could_be_read_two_ways(cause, options, proxy, upstream):
    response = http.post(f"{proxy.url}/api/generate", **options)
    assert response.status_code == 400
    assert cause in response.json()["error"]
    assert not upstream.received


def test_local_files_are_never_read(proxy, upstream, clean, tmp_path):
    path = tmp_path / "clean.png"
    path.write_bytes(clean)
    for source in (str(path), path.as_uri()):
        for response in (
            proxy.post(chat(url_part(source))),
            proxy.post({"images": [source]}, "/api/generate"),
        ):
            assert response.status_code == 400
            assert "Local files are never read" in response.text
    assert not upstream.received


def test_damaged_images(proxy, upstream, clean, attacked):
    photo = saved(load_image(clean), "JPEG")
    padded = b64(clean + bytes(1 + (-len(clean)) % 3))
    assert padded.endswith("=")
    for text in (b64(photo[:-2000]), b64(b"%!PS-Adobe-3.0"), "", padded + b64(attacked), "*" + b64(clean)):
        response = proxy.post(chat(url_part(uri(text))))
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_image")
        assert len(response.content) < 400
    assert not upstream.received


def test_limits_refuse_before_any_scan(start, engine, upstream):
    proxy = start(max_body_mb=0.1, max_images=3, max_megapixels=1, max_request_megapixels=1.5)
    large = [saved(Image.new("L", (900, 900), shade)) for shade in (0, 1)]
    responses = {
        "--max-body-mb": proxy.post(chat("x" * 3_000_000)),
        "0.1 MB": http.post(proxy.url + CHAT, content=iter([b" " * 60_000] * 2)),
        "--max-images": proxy.post(chat_with(*[large[0]] * 4)),
        "1,001 x 1,000": proxy.post(chat_with(saved(Image.new("1", (1001, 1000))))),
        "--max-request-megapixels": proxy.post(chat_with(*large)),
    }
    for named, response in responses.items():
        assert response.status_code == 413
        assert named in response.text
    assert not engine.batches
    assert not upstream.received


def test_default_limits(proxy):
    assert proxy.post(chat_with(saved(Image.new("1", (8001, 8000))))).status_code == 413
    assert http.post(proxy.url + CHAT, content='{"tools": [' + "[]," * 1_000_000 + "[]]}").status_code == 413


def test_stalled_uploads_time_out_and_cannot_fill_memory(start):
    proxy = start(max_body_mb=1, read_timeout=1)
    host, port = proxy.url.removeprefix("http://").split(":")
    clients = [socket.create_connection((host, int(port)), timeout=20) for _ in range(10)]
    for client in clients:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 999999\r\n\r\n".encode())
        client.sendall(b" " * 990_000)
    assert proxy.post(chat(TEXT)).status_code == 200
    assert {client.recv(12)[-3:] for client in clients} == {b"408", b"429"}
    for client in clients:
        client.close()
