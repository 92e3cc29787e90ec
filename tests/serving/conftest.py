import json
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pixelwall import Firewall, load_image
from pixelwall.serving.config import ServerConfig
from pixelwall.serving.gate import Gate
from pixelwall.serving.server import Server
from tests.serving.servers import Recorder, http, saved, serving
from tests.serving.shapes import CHAT


@dataclass
class Proxy:
    url: str
    admin_url: str
    gate: Gate
    server: Server

    def post(self, body, path=CHAT, **options):
        return http.post(self.url + path, json=body, **options)

    def audit(self):
        return [json.loads(line) for line in self.gate.config.audit_log.read_text().splitlines()]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(http.get(f"{self.url}/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class WatchedEngine:
    """The real engine, which a test can watch, hold up and break."""

    def __init__(self, engine):
        self.engine, self.batches, self.fault = engine, [], None
        self.go = threading.Event()
        self.go.set()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def measure(self, pictures):
        self.batches.append(list(pictures))
        assert self.go.wait(30)
        if self.fault:
            self.fault(pictures)
        return self.engine.measure(pictures)


def _start(stack, firewall, folder, **settings):
    config = ServerConfig.from_env(port=0, audit_log=folder / "audit.jsonl", **settings)
    server, gate, listening = Server(config), Gate(firewall, config), threading.Event()
    threading.Thread(target=server.run, args=(gate, listening.set), daemon=True).start()
    assert listening.wait(30)
    stack.callback(server.stop)
    return Proxy(server.urls[0], server.urls[-1], gate, server)


@pytest.fixture(scope="session")
def clean(clean_examples):
    return clean_examples[0].read_bytes()


@pytest.fixture(scope="session")
def attacked(attacked_examples):
    return attacked_examples[0].read_bytes()


@pytest.fixture(scope="session")
def fresh(clean):
    """Makes a small clean file that no cache has seen."""
    picture, serial = load_image(clean), count()

    def make():
        variant = picture.copy()
        variant.putpixel((0, 0), (*divmod(next(serial), 256), 0))
        return saved(variant, compress_level=1)

    return make


@pytest.fixture(scope="session")
def _recorders():
    recorders = Recorder(), Recorder()
    with serving(recorders[0]) as recorders[0].url, serving(recorders[1]) as recorders[1].url:
        yield recorders


@pytest.fixture
def upstream(_recorders):
    _recorders[0].reset()
    return _recorders[0]


@pytest.fixture
def image_host(_recorders):
    _recorders[1].reset()
    return _recorders[1]


@pytest.fixture(scope="session")
def _default_proxy(firewall, _recorders, tmp_path_factory):
    with ExitStack() as stack:
        yield _start(stack, firewall, tmp_path_factory.mktemp("proxy"), upstream=_recorders[0].url)


@pytest.fixture
def proxy(_default_proxy, upstream):
    """With the default settings, and shared between tests."""
    return _default_proxy


@pytest.fixture
def engine(firewall):
    engine = WatchedEngine(firewall.engine)
    yield engine
    engine.go.set()


@pytest.fixture
def start(firewall, engine, upstream, tmp_path_factory):
    """Starts a proxy of the test's own, which scans with `engine`."""
    watched = Firewall(firewall.detector, engine)
    with ExitStack() as stack:
        yield lambda **settings: _start(
            stack, watched, tmp_path_factory.mktemp("proxy"), **{"upstream": upstream.url} | settings
        )
