"""Attacks for testing one's own models. An attack proposes; the harness judges."""

from importlib import import_module
from typing import Any

_HOMES = {
    "Adaptive": "adaptive",
    "Attacker": "recipe",
    "Defence": "defence",
    "FileAttack": "batch",
    "MatchFeatures": "goals",
    "Misclassify": "goals",
    "Outcome": "harness",
    "Recipe": "recipe",
    "SayText": "jailbreak",
    "make_attack": "methods",
    "run_attack": "harness",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Imported on first use, so that using one attack does not load them all."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
