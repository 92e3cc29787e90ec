"""`pixelwall serve` as a process, in front of a real model server."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from huggingface_hub import snapshot_download

from pixelwall import UsageError
from pixelwall.serving.config import ServerConfig
from pixelwall.serving.server import bind
from tests.serving.servers import HeldStream, free_port, http, running, wait_until
from tests.serving.shapes import CHAT, TEXT, b64, chat, chat_with, uri, url_part

SERVE = [sys.executable, "-m", "pixelwall", "serve"]


def test_flags_the_audit_log_and_a_graceful_stop(upstream, attacked, tmp_path):
    port, log = free_port(), tmp_path / "log"
    url = f"http://127.0.0.1:{port}"
    options = ["--upstream", upstream.url, "--port", port, "--allow-field", "one", "--allow-field", "two"]
    upstream.respond = stream = HeldStream("data: {}\n\n", "text/event-stream")
    with running(SERVE + options, f"{url}/readyz", log) as process:
        assert http.post(url + CHAT, json=chat_with(attacked)).status_code == 400
        with http.stream("POST", url + CHAT, json=chat(TEXT, one="1", two="2")) as response:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_closed(port))
            stream.release.set()
            assert response.read() == b"data: {}\n\n" * 2
        assert process.wait(30) == 0
    [line] = (line for line in log.read_text().splitlines() if line.startswith("{"))
    assert json.loads(line)["outcome"] == "blocked"


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_busy_port_is_named():
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        port = str(taken.getsockname()[1])
        result = subprocess.run([*SERVE, "--port", port], capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr


@pytest.mark.parametrize("port", ["port", "80000", "0"])
def test_an_upstream_with_an_impossible_port_is_refused(port):
    with pytest.raises(UsageError, match="upstream"):
        ServerConfig.from_env(upstream=f"http://127.0.0.1:{port}")


def test_every_setting_is_documented():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("serving*.md"))
    assert [name for name in ServerConfig.model_fields if f"`--{name.replace('_', '-')}" not in docs] == []


def one_view_smolvlm(folder):
    """The real weights, set to take one view of an image and not seventeen."""
    patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    source = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns))
    folder.mkdir()
    for file in source.iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)
    return str(folder)


def test_in_front_of_transformers_serve(start, clean, attacked, tmp_path):
    model, port = one_view_smolvlm(tmp_path / "model"), free_port()
    direct = f"http://127.0.0.1:{port}"

    def caption(url, file, **extra_body):
        request = chat(url_part(uri(b64(file))), {"type": "text", "text": "Describe this image."})
        stream = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
            **request | {"model": model}, max_tokens=12, temperature=0, stream=True, extra_body=extra_body
        )
        return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)

    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model]
    with running([*command, "--host", "127.0.0.1", "--port", port], f"{direct}/health", tmp_path / "log"):
        proxy = start(upstream=direct)
        assert caption(proxy.url, clean) == caption(direct, clean) != ""
        with pytest.raises(openai.BadRequestError, match="Image rejected"):
            caption(proxy.url, attacked)
