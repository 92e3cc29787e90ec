"""A fixed picture whose score is saved with a detector, so that a changed model or library is caught."""

import hashlib

import numpy as np
from PIL import Image

from pixelwall.core.engine import Engine
from pixelwall.core.errors import DetectorError
from pixelwall.detectors.record import Probe

_SIDE = 224


def probe_picture() -> Image.Image:
    """Ramps, blocks and grain. Saved detectors depend on every pixel, so it uses no library's generator."""
    y, x = np.mgrid[:_SIDE, :_SIDE]
    pattern = np.stack([x, y, (x // 28 + y // 28) % 2 * 160 + (x * y) % 64], axis=-1)
    grain = np.frombuffer(hashlib.shake_128(b"pixelwall").digest(pattern.size), np.uint8) % 32
    return Image.fromarray((pattern + grain.reshape(pattern.shape)).astype(np.uint8))


def make_probe(engine: Engine, tolerance: float | None = None) -> Probe:
    """`tolerance` must cover a change of precision or device; by default it is 10% of the score."""
    score = engine.measure([probe_picture()])[0].score
    return Probe(score=score, tolerance=0.1 * abs(score) if tolerance is None else tolerance)


def check_probe(score: float, probe: Probe) -> None:
    if not abs(score - probe.score) <= probe.tolerance:
        raise DetectorError(
            f"the detector's probe picture scores {score:.4g} here but scored {probe.score:.4g} when it was "
            "fitted: the model's weights or a library have changed. Restore them, or fit the detector again"
        )
