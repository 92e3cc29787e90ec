"""Nothing else runs the benchmarks, so a renamed import would go unnoticed."""

import pkgutil
from importlib import import_module

import pytest

import benchmarks

MODULES = [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
PEERS = ("art", "schedulefree", "sparsify", "torchattacks")


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_can_be_imported(name, monkeypatch):
    monkeypatch.syspath_prepend(benchmarks.__path__[0])  # Some are run as scripts, and import a neighbour.
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        pytest.skip(f"{error.name} is not installed")
