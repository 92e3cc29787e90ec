"""The firewall over HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pixelwall.serving.guardrail import PixelwallGuardrail
    from pixelwall.serving.middleware import FirewallMiddleware

__all__ = ["FirewallMiddleware", "PixelwallGuardrail"]

# Imported on first use: one needs torch, and the other LiteLLM too.
_LAZY = {"FirewallMiddleware": "middleware", "PixelwallGuardrail": "guardrail"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
