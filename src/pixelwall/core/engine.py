"""The step from pictures to scores, as the firewall sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pixelwall.core.verdict import Box

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The most suspect finding in one picture."""

    score: float
    kind: str = "perturbation"
    region: Box | None = None


class Engine(Protocol):
    """Cuts 8-bit RGB pictures into views, runs the model on them and scores the activations."""

    def measure(self, pictures: Sequence[Image]) -> list[Measurement]:
        """One measurement a picture, in order. Safe to call from several threads."""

    def heat(self, picture: Image) -> Tensor:
        """Local scores [rows, columns] that cover the whole picture, on the scale of `Measurement.score`."""

    def allowance(self, pixels: int) -> float:
        """How far the threshold rises for a file with this many pixels: more views, more chances to err."""
