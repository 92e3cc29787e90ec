"""The repairs, by name."""

import copy
from collections.abc import Callable

import torch

from pixelwall.core.errors import UsageError
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.eigenshield import EigenShield, Samples
from pixelwall.models.diffusion import Denoiser
from pixelwall.repair.base import ModelRepair, PixelRepair
from pixelwall.repair.diffpure import DiffPure
from pixelwall.repair.dither import Dithered
from pixelwall.repair.eigenshield import PatchShield, TokenShield
from pixelwall.repair.filters import Blur, Jpeg
from pixelwall.repair.purifier import Purifier
from pixelwall.repair.shift import Shift

DEFAULT = "dithered"
TOKEN_SHIELD = "eigenshield-tokens"

PIXEL_REPAIRS: dict[str, Callable[[Detector | None, torch.device | str], PixelRepair]] = {
    "dithered": lambda detector, device: Dithered(Purifier.load(device=device)),
    "bent": lambda detector, device: Dithered(Purifier.load(device=device), bend=True),
    "purifier": lambda detector, device: Purifier.load(device=device),
    "blur": lambda detector, device: Blur(),
    "jpeg": lambda detector, device: Jpeg(),
    "shift": lambda detector, device: Shift(),
    "eigenshield": lambda detector, device: PatchShield(_shield(detector, "patches")),
    "diffpure": lambda detector, device: DiffPure(Denoiser(device=device)),
}


def load_repair(
    name: str | None = None, detector: Detector | None = None, device: torch.device | str = "cpu"
) -> PixelRepair:
    """The default repair, a named one, or a purifier's weights file, for pixels on `device`.

    `detector` may hold the repair's fitted settings.
    """
    if name is not None and name.endswith(".safetensors"):
        return Dithered(Purifier.load(name, device))
    if name is not None and name not in PIXEL_REPAIRS:
        if name == TOKEN_SHIELD or (detector and model_repair(name, detector, device)):
            raise UsageError(
                f"{name} acts inside the model; use protect(..., action='repair', method={name!r})"
            )
        raise UsageError(f"there is no repair {name!r}; choose from {', '.join(PIXEL_REPAIRS)}")
    return PIXEL_REPAIRS[name or DEFAULT](detector, device)


def model_repair(name: str, detector: Detector, device: torch.device | str) -> ModelRepair | None:
    """The detector's in-process repair of that name, if the name is one's."""
    if name == TOKEN_SHIELD:
        if (shield := _shield(detector, "tokens")) is None:
            raise UsageError(f"{name} needs a detector from `pixelwall fit --method eigenshield` on a VLM")
        return TokenShield(shield)
    parts = (copy.deepcopy(part).to(device) for part in detector.parts if part.type_name == name)
    return next((part for part in parts if isinstance(part, ModelRepair)), None)


def _shield(detector: Detector | None, samples: Samples) -> EigenShield | None:
    parts = detector.parts if detector else ()
    return next((p for p in parts if isinstance(p, EigenShield) and p.config.samples == samples), None)
