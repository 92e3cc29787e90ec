"""Pixelwall: a firewall that stops adversarial images before they reach a vision model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pixelwall.core.errors import (
    AdversarialImageError,
    DetectorError,
    ImageError,
    ImageTooLargeError,
    ModelError,
    PixelwallError,
    UsageError,
)
from pixelwall.core.verdict import Verdict

if TYPE_CHECKING:
    from pixelwall.firewall.protect import protect
    from pixelwall.firewall.repairer import Repairer
    from pixelwall.firewall.standalone import Firewall
    from pixelwall.images.load import load_image

__all__ = [
    "AdversarialImageError",
    "DetectorError",
    "Firewall",
    "ImageError",
    "ImageTooLargeError",
    "ModelError",
    "PixelwallError",
    "Repairer",
    "UsageError",
    "Verdict",
    "load_image",
    "protect",
]

# Imported on first use, so that `pixelwall --help` does not wait for torch.
_LAZY = {
    "Firewall": "pixelwall.firewall.standalone",
    "Repairer": "pixelwall.firewall.repairer",
    "load_image": "pixelwall.images.load",
    "protect": "pixelwall.firewall.protect",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pixelwall' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
