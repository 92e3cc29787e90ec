"""The scan API, and its page in Chromium."""

import hashlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving.servers import http
from tests.serving.shapes import chat_with

DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def test_the_scan_api_agrees_with_the_library(start, firewall, clean, attacked):
    url = start(upstream=None).url
    for file, verdict in ((clean, "clean"), (attacked, "adversarial")):
        result = http.post(f"{url}/scan", content=file).json()
        assert (result["verdict"], result["sha256"]) == (verdict, hashlib.sha256(file).hexdigest())
        assert result["score"] == pytest.approx(firewall.scan(file).score)
    assert http.get(f"{url}/openapi.json").json()["paths"].keys() == {"/scan"}
    assert all(http.get(url + path).status_code == 200 for path in ("/docs", "/readyz", "/metrics"))


@pytest.mark.parametrize("path", ["/scan", "/scan?heat_map=true"])
def test_a_scan_that_fails_has_no_verdict(path, start, engine, clean):
    url = start(upstream=None, max_body_mb=1).url + path
    for file, status in ((b"", 400), (b"/etc", 400), (clean[:-500], 400), (bytes(1_000_001), 413)):
        response = http.post(url, content=file)
        assert (response.status_code, response.json().keys()) == (status, {"error"})
    engine.fault = lambda pictures: 1 / 0
    assert http.post(url, content=clean).status_code == 503


def test_scores_are_only_on_the_admin_port(start, upstream, attacked):
    proxy = start(admin_port=0)
    assert http.post(f"{proxy.admin_url}/scan", content=attacked).json()["verdict"] == "adversarial"
    assert http.post(f"{proxy.admin_url}/v1/chat/completions", json=chat_with(attacked)).status_code == 404
    disguised = {"host": proxy.admin_url.removeprefix("http://")}
    assert http.post(f"{proxy.url}/scan", content=attacked, headers=disguised).status_code == 404
    assert not upstream.received


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page(start, clean, attacked):
    url = start(upstream=None).url
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=30_000)
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)

        name = "<img src=x onerror=alert(1)>.png"
        page.evaluate(DROP, [name, list(attacked)])
        expect(page.locator("#verdict")).to_have_text("Adversarial")
        expect(page.locator("#name")).to_have_text(name)
        expect(page.locator("#heat")).not_to_have_js_property("naturalWidth", 0)
        expect(page.locator("#heat")).to_be_visible()

        page.set_input_files("#file", {"name": "clean.png", "mimeType": "image/png", "buffer": clean})
        expect(page.locator("#verdict")).to_have_text("Clean")

        page.evaluate(DROP, ["notes.png", list(b"some text")])
        expect(page.locator("#verdict")).to_have_text("Not scanned")
        expect(page.locator("#reason")).to_contain_text("not a recognised image")
        expect(page.locator("#heat")).to_be_hidden()
    assert not errors
    assert all(address.removeprefix("blob:").startswith(url) for address in requested)
