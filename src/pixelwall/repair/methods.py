"""The pixel repairs, by name."""

import torch

from pixelwall.core.errors import UsageError
from pixelwall.detectors.detector import Detector
from pixelwall.repair.base import PixelRepair
from pixelwall.repair.filters import Blur, Jpeg

DEFAULT = "blur"


def load_repair(
    name: str | None = None, detector: Detector | None = None, device: torch.device | str = "cpu"
) -> PixelRepair:
    """The named repair, for pixels on `device`."""
    name = name or DEFAULT
    if name not in ("blur", "jpeg"):
        raise UsageError(f"there is no repair {name!r}")
    return Blur() if name == "blur" else Jpeg()
