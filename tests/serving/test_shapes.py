"""The real SDKs, through the proxy, to an upstream that records what arrives."""

from functools import cache

import anthropic
import ollama
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pixelwall import load_image
from pixelwall.serving import vocabulary
from pixelwall.serving.config import Config
from pixelwall.serving.refusals import Refusal
from pixelwall.serving.wire import find_images
from tests.serving import shapes
from tests.serving.servers import http
from tests.serving.shapes import CHAT, MESSAGES, RESPONSES, SHAPES, TEXT, b64, chat, uri

BLOCKS = (openai.BadRequestError, anthropic.BadRequestError, ollama.ResponseError)


@cache
def clients(url):
    return (
        openai.OpenAI(base_url=f"{url}/v1", api_key="sk-secret"),
        anthropic.Anthropic(base_url=url, api_key="sk-secret"),
        ollama.Client(url),
    )


def send(url, path, body, **stream):
    gpt, claude, llama = clients(url)
    methods = {
        CHAT: gpt.chat.completions.create,
        RESPONSES: gpt.responses.create,
        MESSAGES: claude.messages.create,
        "/api/chat": llama.chat,
        "/api/generate": llama.generate,
    }
    if path in methods:
        return methods[path](**body, **stream)
    return gpt.post(url + path, body=body | stream, cast_to=object)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_attacked_image_never_arrives(shape, proxy, upstream, attacked):
    before = len(proxy.audit())
    with pytest.raises(BLOCKS, match="Image rejected by the image firewall") as caught:
        list(send(proxy.url, *SHAPES[shape](b64(attacked)), stream=True))
    assert caught.value.status_code == 400
    assert not upstream.received
    assert len(proxy.audit()) == before + 1  # The SDK did not retry.


@pytest.mark.parametrize("shape", SHAPES)
def test_a_clean_request_arrives_with_the_same_pixels_and_fields(shape, proxy, upstream, clean):
    path, body = SHAPES[shape](b64(clean))
    send(proxy.url, path, body)
    [text] = shapes.base64_in(upstream.received[0].body)
    send(upstream.url, *SHAPES[shape](text))
    through, direct = upstream.received
    assert (through.path, through.body) == (direct.path, direct.body)
    assert shapes.pictures_in(through.body)[0].tobytes() == load_image(clean).tobytes()
    for name in direct.headers.keys() - {"host", "content-length", "connection"}:
        assert through.headers[name] == direct.headers[name]


def test_each_api_gets_its_own_error_shape_and_no_score(proxy, attacked):
    def blocked(shape):
        path, body = SHAPES[shape](b64(attacked))
        response = proxy.post(body | {"stream": True}, path)
        assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
        assert set(response.headers) == {
            "content-type",
            "content-length",
            "x-pixelwall-id",
            "x-pixelwall-code",
        }
        return (
            response.json(),
            f"Image rejected by the image firewall (id {response.headers['x-pixelwall-id']}).",
        )

    param = "messages[0].content[1]"
    body, message = blocked("image_url from user")
    error = {"type": "invalid_request_error", "message": f"{param}: {message}"}
    assert body == {"error": {**error, "param": param, "code": "content_policy_violation"}}
    body, message = blocked("Anthropic image")
    assert body == {"type": "error", "error": {**error, "message": f"{param}: {message}"}}
    body, message = blocked("Ollama generate")
    assert body == {"error": f"images[0]: {message}"}


def test_one_attacked_image_among_clean_ones_is_named(proxy, upstream, clean, attacked):
    response = proxy.post(shapes.chat_with(clean, clean, attacked, clean))
    assert response.json()["error"]["param"] == "messages[0].content[2]"
    assert not upstream.received


def test_a_uuid_is_stripped_from_an_image(proxy, upstream, clean, attacked):
    def part(file):
        return {"type": "text", "uuid": "cached-before", "image_url": uri(b64(file))}

    assert proxy.post(chat(part(attacked))).status_code == 400
    assert proxy.post(chat(part(clean))).status_code == 200
    [received] = upstream.received
    assert received.body["messages"][0]["content"][0].keys() == {"type", "image_url"}


@pytest.mark.parametrize("kind", [{}, {"type": "anything"}, {"type": "base64", "url": "file:///a.png"}])
def test_any_anthropic_source_but_url_is_read_as_base64(kind, proxy, upstream, clean, attacked):
    def post(file):
        path, body = shapes.in_messages({"type": "image", "source": {**kind, "data": b64(file)}})
        return proxy.post(body, path).status_code

    assert (post(attacked), post(clean)) == (400, 200)
    source = upstream.received[0].body["messages"][0]["content"][1]["source"]
    assert source.keys() == {"type", "media_type", "data"}
    assert (source["type"], source["media_type"]) == ("base64", "image/png")


def test_ordinary_sdk_calls_arrive_untouched(proxy, upstream):
    schema = {"type": "object", "properties": {"image_url": {"type": "string"}, "file": {"type": "image"}}}
    call = {"name": "open", "arguments": '{"image_url": "file:///a.png"}'}

    def use(url):
        gpt, claude, llama = clients(url)
        messages = [
            {"role": "user", "content": "data:image/png is a URI scheme", "name": "ann"},
            {"role": "assistant", "content": None, "audio": None, "refusal": None, "annotations": []}
            | {"tool_calls": [{"id": "c", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": [TEXT]},
        ]
        extras = {"top_k": 5, "new_sampler": 0.5, "chat_template_kwargs": {"enable_thinking": False}}
        tools = [{"type": "function", "function": {"name": "open", "parameters": schema}}]
        assert gpt.models.list().data[0].id == "m"
        gpt.models.retrieve("org/model-1.5")
        gpt.embeddings.create(model="m", input=[[1, 2], [3]], encoding_format="float")
        gpt.post("/completions", body={"prompt": ["a", "b"], "logit_bias": {"5": -1}}, cast_to=object)
        gpt.chat.completions.create(model="m", messages=messages, tools=tools, seed=2**70, extra_body=extras)
        items = [
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": "done"},
            {"type": "message", "id": "m", "role": "assistant", "content": [{**TEXT, "type": "output_text"}]},
        ]
        gpt.responses.create(
            model="m", input=items, tools=[{"type": "web_search"}], previous_response_id=None
        )
        gpt.responses.retrieve("resp_1")
        gpt.responses.cancel("resp_1")
        blocks = [
            {"type": "thinking", "thinking": "hm", "signature": "s"},
            {"type": "tool_use", "id": "t", "name": "open", "input": {"type": "image", "source": "a.png"}},
        ]
        request = chat(
            *blocks, role="assistant", system="Hi", tools=[{"name": "open", "input_schema": schema}]
        )
        claude.beta.messages.create(**request, max_tokens=5, betas=["a-beta"], metadata={"user_id": "u"})
        claude.messages.count_tokens(**request)
        llama.list()
        llama.show("m")
        llama.embed("m", ["a"])
        llama.chat("m", [{"role": "user", "content": "Hi"}], tools=tools[:0], format=schema, keep_alive="5m")
        received, upstream.received = upstream.received, []
        keys = ("authorization", "x-api-key", "anthropic-beta", "user-agent")
        return [(r.method, r.path, r.query, r.raw and r.body, *map(r.headers.get, keys)) for r in received]

    direct = use(upstream.url)
    assert len(direct) == 14
    assert use(proxy.url) == direct


def test_json_as_curl_and_windows_send_it(proxy, upstream):
    text = '{"model": "m",\r\n "prompt": "caf\u00e9 \\ud83d"}\r\n'
    form = {"content-type": "application/x-www-form-urlencoded"}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert http.post(f"{proxy.url}/api/generate", content=text.encode(encoding), headers=form).is_success
    assert [received.body["prompt"] for received in upstream.received] == ["caf\u00e9 \ud83d"] * 3


KEYS = "type content output source data url image_url images Images result uuid image text multimodal_data"
KINDS = st.sampled_from([*vocabulary.IMAGE_TYPES, "text", "tool_result", "url", "file", "PIXELS", None, 7])
TREES = st.recursive(
    KINDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(TREES)
@settings(max_examples=400, derandomize=True, deadline=None)
def test_any_tree_is_refused_or_keeps_nothing_where_an_image_could_be(tree):
    def check(node, key=None):
        if isinstance(node, dict):
            for name, child in node.items():
                check(child, name)
        elif isinstance(node, list):
            for child in node:
                check(child, key)
        elif isinstance(node, str) and key not in ("type", "text", "content", "output", "media_type"):
            assert node.endswith("SCANNED")

    body = chat(tree)
    try:
        slots = find_images(body, Config())
    except Refusal:
        return
    for slot in slots:
        slot.fill("image/png", "SCANNED")
    check(body["messages"][0]["content"], "content")
