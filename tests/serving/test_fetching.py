"""Image URLs. Every host here is a server that the tests started on loopback."""

import pytest
from starlette.responses import RedirectResponse, Response, StreamingResponse

from pixelwall import load_image
from tests.serving.servers import HeldStream
from tests.serving.shapes import chat, in_messages, pictures_in, url_part


def error(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.fixture
def fetching(start, image_host):
    return lambda **settings: start(allow_host=[image_host.url.removeprefix("http://")], **settings)


def test_no_host_is_allowed_by_default(proxy, upstream, image_host):
    response = proxy.post(chat(url_part(f"{image_host.url}/a.png?key=secret")))
    assert error(response) == (400, "image_host_not_allowed")
    assert "--allow-host 127.0.0.1" in response.text
    assert "secret" not in response.text + str(proxy.audit())
    assert not image_host.received + upstream.received


def test_a_url_is_fetched_once_and_inlined(fetching, upstream, image_host, clean, attacked):
    files = iter([clean, attacked])
    image_host.respond = lambda request: Response(next(files))
    proxy, url = fetching(), f"{image_host.url}/a.png"
    path, body = in_messages({"type": "image", "source": {"type": "url", "url": url}}, url_part(url))
    assert proxy.post(body, path, headers={"authorization": "Bearer key"}).status_code == 200
    [fetch], [received] = image_host.received, upstream.received
    assert "authorization" not in fetch.headers
    assert url.encode() not in received.raw
    assert [picture.tobytes() for picture in pictures_in(received.body)] == [load_image(clean).tobytes()] * 2
    assert error(proxy.post(chat(url_part(url)))) == (400, "content_policy_violation")


def test_only_the_allowed_host_and_port_are_contacted(fetching, upstream, image_host):
    proxy, allowed = fetching(), image_host.url.removeprefix("http://")
    other = upstream.url.removeprefix("http://")
    image_host.respond = lambda request: RedirectResponse(upstream.url)
    for url in (
        upstream.url,
        image_host.url.replace("127.0.0.1", "localhost"),
        f"http://{allowed}@{other}/",
        f"http://{other}/#@{allowed}",
        f"http://{other}\\@{allowed}/",
    ):
        assert proxy.post(chat(url_part(image_host.url), url_part(url))).status_code == 400
    assert not image_host.received
    assert error(proxy.post(chat(url_part(image_host.url)))) == (400, "image_host_not_allowed")
    assert not upstream.received


def test_a_wildcard_needs_a_subdomain(start, image_host):
    url = image_host.url.replace("127.0.0.1", "localhost")
    response = start(allow_host=["*.localhost", "*.host"]).post(chat(url_part(url)))
    assert error(response) == (400, "image_host_not_allowed")


def test_redirects_are_followed_up_to_a_limit_and_never_to_a_file(fetching, image_host, clean, tmp_path):
    (tmp_path / "a.png").write_bytes(clean)
    hops = {"/3": "/2", "/2": "1", "/1": "/0", "/file": (tmp_path / "a.png").as_uri()}
    image_host.respond = lambda r: (
        RedirectResponse(hops[r.url.path]) if r.url.path in hops else Response(clean)
    )
    proxy = fetching(max_redirects=2)
    assert proxy.post(chat(url_part(f"{image_host.url}/2"))).status_code == 200
    for path in ("/3", "/file"):
        assert error(proxy.post(chat(url_part(image_host.url + path)))) == (400, "image_fetch_failed")


@pytest.mark.parametrize(
    ("respond", "status", "cause"),
    [
        (lambda request: Response(bytes(200_000)), 413, "--max-body-mb"),
        (lambda request: StreamingResponse([bytes(10_000)] * 20), 413, "--max-body-mb"),
        (HeldStream(b"slow", "image/png"), 400, "--fetch-timeout"),
        (lambda request: Response(status_code=404), 400, "answered 404"),
        (lambda request: Response("<html>"), 400, "not a recognised image"),
    ],
)
def test_failed_fetches(respond, status, cause, fetching, upstream, image_host):
    image_host.respond = respond
    proxy = fetching(max_body_mb=0.1, fetch_timeout=0.2 if "timeout" in cause else 20)
    response = proxy.post(chat(url_part(image_host.url)))
    assert response.status_code == status
    assert cause in response.text
    assert not upstream.received
