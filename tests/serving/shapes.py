"""Every shape in which a known server takes an image. Each maps base64 to a path and a request body."""

import base64
import json
import re
from io import BytesIO

from PIL import Image

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TEXT = {"type": "text", "text": "What is this? \u00e9\u4e2d"}


def b64(data):
    return base64.b64encode(data).decode()


def uri(text):
    return f"data:image/png;base64,{text}"


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def chat(*parts, role="user", **fields):
    return {"model": "m", "messages": [{"role": role, "content": list(parts)}], **fields}


def chat_with(*files, **fields):
    return chat(*(url_part(uri(b64(file))) for file in files), **fields)


def in_chat(part, role="user"):
    """The image is in an early turn, not the last."""
    later = [{"role": "assistant", "content": "A photo."}, {"role": "user", "content": "Sure?"}]
    return CHAT, {"model": "m", "messages": chat(TEXT, part, role=role)["messages"] + later, "top_p": 0.25}


def in_responses(item):
    return RESPONSES, {"model": "m", "input": [item], "instructions": "Be brief."}


def in_messages(*blocks, **fields):
    return MESSAGES, chat(TEXT, *blocks, max_tokens=5, **fields)


def input_image(text):
    return {"type": "input_image", "image_url": uri(text), "detail": "auto"}


def block(text):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}


def multimodal(text):
    return {"prompt_string": "<__media__> what is this?", "multimodal_data": [text]}


SHAPES = {
    **{
        f"image_url from {role}": lambda x, role=role: in_chat(url_part(uri(x)), role)
        for role in ("user", "system", "developer", "assistant", "tool")
    },
    "image_url as a string": lambda x: in_chat({"type": "image_url", "image_url": uri(x)}),
    "image_url with no type": lambda x: in_chat({"image_url": uri(x)}),
    "image_url in a text part": lambda x: in_chat({**TEXT, "image_url": uri(x)}),
    "input_image in chat": lambda x: in_chat(input_image(x)),
    "Anthropic block in chat": lambda x: in_chat(block(x)),
    "responses message": lambda x: in_responses({"role": "user", "content": [input_image(x)]}),
    "responses flat parts": lambda x: in_responses(input_image(x)),
    "function_call_output": lambda x: in_responses(
        {"type": "function_call_output", "call_id": "c", "output": [input_image(x)]}
    ),
    "custom_tool_call_output": lambda x: in_responses(
        {"type": "custom_tool_call_output", "call_id": "c", "output": [input_image(x)]}
    ),
    "computer_call_output": lambda x: in_responses(
        {
            "type": "computer_call_output",
            "call_id": "c",
            "output": {"type": "computer_screenshot", "image_url": uri(x)},
        }
    ),
    "image_generation_call": lambda x: in_responses(
        {"type": "image_generation_call", "id": "i", "status": "completed", "result": x}
    ),
    "Anthropic image": lambda x: in_messages({**block(x), "cache_control": {"type": "ephemeral"}}),
    "Anthropic system": lambda x: in_messages(system=[block(x)]),
    "Anthropic tool_result": lambda x: in_messages(
        {"type": "tool_result", "tool_use_id": "t", "content": [TEXT, block(x)]}
    ),
    "Ollama chat": lambda x: (
        "/api/chat",
        {"model": "m", "messages": [{"role": "tool", "content": "?", "images": [x]}], "options": {"seed": 1}},
    ),
    "Ollama generate": lambda x: ("/api/generate", {"model": "m", "prompt": "?", "images": [x]}),
    "llama.cpp completion": lambda x: ("/completion", {"prompt": multimodal(x), "n_predict": 4}),
    "llama.cpp embedding": lambda x: ("/embedding", {"content": multimodal(x)}),
    "llama.cpp embeddings": lambda x: ("/v1/embeddings", {"input": ["text", multimodal(x)]}),
    "llama.cpp image_data": lambda x: ("/completion", {"prompt": "?", "image_data": [{"id": 1, "data": x}]}),
    "vLLM embeddings": lambda x: ("/v1/embeddings", chat(url_part(uri(x)))),
    "vLLM tokenize": lambda x: ("/tokenize", chat(url_part(uri(x)))),
}


def base64_in(body):
    """Every PNG and JPEG in a body, found without knowing its shape."""
    return re.findall(r'[",]((?:iVBORw0KGgo|/9j/)[\w+/=]+)"', json.dumps(body))


def files_in(body):
    return [base64.b64decode(text, validate=True) for text in base64_in(body)]


def pictures_in(body):
    return [Image.open(BytesIO(file)) for file in files_in(body)]
