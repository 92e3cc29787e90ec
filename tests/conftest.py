import os
from pathlib import Path

import pytest

from pixelwall import Firewall

EXAMPLES = Path(__file__).parent.parent / "examples"


def pytest_configure():
    """Workers and the programs that tests start inherit these."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # They would otherwise fight over the cores.
    # The hub's HTTP client overflows on the huge value that some hub mirrors advise.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


@pytest.fixture(scope="session", autouse=True)
def _one_secret():
    """Servers that tests start give repeatable verdicts, and write no secret in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXELWALL_SECRET", "the secret of the test suite")
        yield


@pytest.fixture(scope="session")
def firewall():
    return Firewall.load()


@pytest.fixture(scope="session")
def clean_examples():
    return sorted((EXAMPLES / "clean").glob("*.png"))


@pytest.fixture(scope="session")
def attacked_examples():
    """Each is the clean example of the same name, attacked."""
    return sorted((EXAMPLES / "attacked").glob("*.png"))
