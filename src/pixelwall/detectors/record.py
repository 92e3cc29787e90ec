"""What a detector folder records beside its weights."""

from typing import Literal

from pydantic import JsonValue, NonNegativeInt, PositiveInt

from pixelwall.core.settings import Settings


class ModelRecord(Settings):
    id: str
    """A hub name or a folder."""
    revision: str | None = None


class Calibration(Settings):
    """A threshold and the evidence for it."""

    threshold: float
    fpr: float
    """The false-alarm rate asked for."""
    size: PositiveInt
    """The number of clean images used."""
    above: NonNegativeInt
    """How many of them the rule leaves above the threshold."""
    interval: tuple[float, float]
    """95% interval for the true false-alarm rate on images like them."""


class Probe(Settings):
    """The score of a fixed picture, checked on load to catch a changed model or library."""

    score: float
    tolerance: float


class DetectorRecord(Settings):
    model: ModelRecord
    views: Literal["windows", "model"]
    """`windows` searches the whole picture at several scales; `model` uses the model's own preprocessing."""
    preprocessing: dict[str, JsonValue]
    calibration: Calibration
    probe: Probe
