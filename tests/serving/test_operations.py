"""Actions, the cache, the queue, failure, and what an operator sees."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from pixelwall import UsageError, load_image
from pixelwall.serving.config import Config, ServerConfig, read_allowlist
from tests.serving.servers import http, saved, wait_until
from tests.serving.shapes import TEXT, b64, chat, chat_with, pictures_in


@pytest.fixture
def pool(engine):
    with ThreadPoolExecutor(8) as pool:
        yield pool
        engine.go.set()


def hold(proxy, engine, pool, file):
    """Occupy a worker with this file until `engine.go` is set."""
    engine.go.clear()
    first = pool.submit(proxy.post, chat_with(file))
    wait_until(lambda: engine.batches)
    return first


def crash(pictures):
    raise RuntimeError("CUDA out of memory")


def test_the_audit_log_has_scores_but_no_images_prompts_or_keys(start, firewall, clean, attacked):
    proxy = start(block_code="image_blocked")
    body = chat_with(clean, attacked, user="secret-name")
    response = proxy.post(body, params={"key": "secret-1"}, headers={"authorization": "Bearer secret-2"})
    assert response.json()["error"]["code"] == "image_blocked"
    proxy.post(chat(TEXT, **{"a\n" + b64(clean): "x"}))
    blocked, refused = proxy.audit()
    assert (blocked["id"], blocked["outcome"]) == (response.headers["x-pixelwall-id"], "blocked")
    assert blocked["images_found"] == len(blocked["images"]) == 2
    assert [image["outcome"] for image in blocked["images"]] == ["passed", "blocked"]
    assert blocked["images"][1]["sha256"] == hashlib.sha256(attacked).hexdigest()
    assert blocked["images"][1]["score"] == pytest.approx(firewall.scan(attacked).score, rel=0.05)
    assert refused["outcome"] == "unsupported"
    assert "secret" not in str(proxy.audit())
    assert len(str(proxy.audit())) < 2000
    assert proxy.metric("pixelwall_requests_total", api="openai", outcome="blocked") == 1
    assert proxy.metric("pixelwall_images_total", outcome="passed") == 1


def test_the_log_action_forwards_flagged_images_but_not_unscannable_ones(start, upstream, attacked):
    proxy = start(action="log")
    assert proxy.post(chat_with(attacked)).status_code == 200
    assert proxy.post(chat_with(attacked[:500])).status_code == 400
    [received] = upstream.received
    assert pictures_in(received.body)[0].tobytes() == load_image(attacked).tobytes()
    assert proxy.audit()[0]["images"][0]["outcome"] == "logged"


def test_the_allowlist_passes_only_those_bytes(start, attacked, tmp_path):
    path = tmp_path / "allow.txt"
    path.write_text(
        f"# reviewed\r\n\r\n{hashlib.sha256(attacked).hexdigest().upper()} *a.png\r\n", "utf-8-sig"
    )
    proxy = start(allowlist=path)
    assert proxy.post(chat_with(attacked)).status_code == 200
    assert proxy.post(chat_with(attacked + b"\0")).status_code == 400
    assert proxy.audit()[0]["images"][0]["outcome"] == "allowlisted"
    path.write_text("\n" + "a" * 128)
    with pytest.raises(UsageError, match="line 2"):
        read_allowlist(path)


def test_the_cache_gives_the_same_answers_without_scanning(start, engine, upstream, clean, attacked):
    proxy = start()
    assert [proxy.post(chat_with(file)).status_code for file in (clean, attacked) * 2] == [200, 400] * 2
    assert len(engine.batches) == 2
    assert upstream.received[0].raw == upstream.received[1].raw
    assert proxy.metric("pixelwall_images_total", cached="true") == 2


def test_the_same_pixels_in_another_shape_are_another_image(proxy, upstream):
    sizes = [(16, 64), (64, 16)]
    proxy.post(chat_with(*(saved(Image.new("RGB", size)) for size in sizes)))
    assert [picture.size for picture in pictures_in(upstream.received[0].body)] == sizes


def test_the_cache_keeps_to_its_size(start, engine, fresh):
    files = [fresh() for _ in range(3)]
    size = 2.5 * len(b64(files[0]))
    proxy = start(cache_mb=size / 1e6)
    for file in (*files, files[2], files[0]):
        assert proxy.post(chat_with(file)).status_code == 200
    assert len(engine.batches) == 4
    assert 0 < proxy.metric("pixelwall_cache_bytes") <= size
    assert start(cache_mb=0).post(chat_with(files[0])).status_code == 200


def test_waiting_images_are_batched_and_a_full_queue_holds_up_nothing_else(
    start, engine, pool, upstream, fresh, clean, attacked
):
    proxy = start(workers=1, max_queue=3)
    proxy.post(chat_with(clean))
    engine.batches.clear()
    first = hold(proxy, engine, pool, fresh())
    files = [fresh(), attacked, fresh()]
    waiting = [pool.submit(proxy.post, chat_with(file)) for file in (*files, files[0])]
    wait_until(lambda: proxy.metric("pixelwall_queued_images") == 3)

    refused = proxy.post(chat_with(fresh()))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert proxy.post(chat(TEXT)).status_code == 200
    assert proxy.post(chat_with(clean)).status_code == 200
    engine.go.set()
    assert [future.result().status_code for future in (first, *waiting)] == [200, 200, 400, 200, 200]
    assert [len(batch) for batch in engine.batches] == [1, 3]


def test_a_large_image_does_not_hold_up_a_small_one(start, engine, pool, fresh):
    proxy = start(workers=1)
    hold(proxy, engine, pool, saved(Image.new("L", (1200, 1000))))
    pool.submit(proxy.post, chat_with(fresh()))
    wait_until(lambda: len(engine.batches) == 2)


def test_an_image_whose_client_left_is_neither_scanned_nor_forwarded(start, engine, pool, upstream, fresh):
    proxy = start(workers=1)
    first = hold(proxy, engine, pool, fresh())
    with pytest.raises(httpx.ReadTimeout):
        proxy.post(chat_with(fresh()), timeout=httpx.Timeout(20, read=0.3))
    wait_until(lambda: proxy.metric("pixelwall_requests_total", outcome="client_left"))
    engine.go.set()
    assert first.result().status_code == proxy.post(chat_with(fresh())).status_code == 200
    assert len(upstream.received) == sum(map(len, engine.batches)) == 2


@pytest.mark.parametrize("action", ["block", "log"])
def test_a_broken_detector_fails_closed_and_recovers(action, start, engine, upstream, clean, monkeypatch):
    monkeypatch.setattr("pixelwall.serving.gate._PROBE_INTERVAL", 0)
    proxy = start(action=action)
    engine.fault = crash
    response = proxy.post(chat_with(clean))
    assert (response.status_code, response.json()["error"]["code"]) == (503, "detector_unavailable")
    assert "CUDA" not in response.text
    assert not upstream.received
    assert [http.get(proxy.url + path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert proxy.post(chat(TEXT)).status_code == 200
    engine.fault = None
    assert proxy.post(chat_with(clean)).status_code == http.get(f"{proxy.url}/readyz").status_code == 200


def test_a_hung_detector_fails_closed(start, engine, upstream, clean):
    proxy = start(scan_timeout=0.1)
    engine.go.clear()
    assert proxy.post(chat_with(clean)).status_code == http.get(f"{proxy.url}/readyz").status_code == 503
    assert not upstream.received


def test_an_image_that_breaks_the_detector_fails_alone(start, engine, pool, fresh):
    proxy = start(workers=1)
    engine.fault = lambda pictures: any(picture.width == 7 for picture in pictures) and crash(pictures)
    hold(proxy, engine, pool, fresh())
    waiting = [pool.submit(proxy.post, chat_with(file)) for file in (saved(Image.new("L", (7, 7))), fresh())]
    wait_until(lambda: proxy.metric("pixelwall_queued_images") == 2)
    engine.go.set()
    assert [future.result().status_code for future in waiting] == [503, 200]


def test_settings_come_from_variables(monkeypatch):
    monkeypatch.setenv("PIXELWALL_ALLOW_HOST", "A.example, *.b.example:8443")
    monkeypatch.setenv("PIXELWALL_MAX_IMAGES", "7")
    config = Config.from_env(action="log")
    assert (config.allow_host, config.max_images) == (("a.example", "*.b.example:8443"), 7)


@pytest.mark.parametrize(
    "setting",
    [
        {"upstream": "localhost:8000"},
        {"allow_host": "https://a.example/"},
        {"allow_host": "*"},
        {"allow_route": "rerank"},
        {"action": "allow"},
        {"max_images": 0},
        {"max_imags": 1},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        ServerConfig.from_env(**setting)
