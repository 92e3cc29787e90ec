"""The shipped detector or a saved one, exactly as `pixelwall scan` runs it."""

from typing import ClassVar

import torch
from torch import Tensor

from pixelwall.core.errors import DetectorError
from pixelwall.detectors.pip import PipScorer
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.firewall.standalone import Firewall

_SLACK = 0.5
"""An attacker stays this far under the threshold, since a real scan rounds otherwise than the soft score."""


class SavedDetector(DefenceSpec):
    """Its score is the verdict's score less the verdict's threshold."""

    learns: ClassVar[bool] = False
    path: str | None = None
    """A detector folder. By default, the shipped detector."""
    recalibrate: bool = False
    """Replace its threshold with one set on the `calibrate` split."""

    def build(self, source: Source) -> Defence:
        firewall = Firewall.load(self.path, device=source.device)
        record = firewall.detector.record

        def score(pixels: Tensor) -> Tensor:
            arrays = (pixels * 255).round().to("cpu", torch.uint8).permute(0, 2, 3, 1).contiguous().numpy()
            margins = []
            for verdict in firewall.scan_many(list(arrays)):
                if verdict.score is None or verdict.threshold is None:
                    raise DetectorError(f"an image could not be scanned: {verdict.reason}")
                margins.append(verdict.score - verdict.threshold)
            return torch.tensor(margins, device=pixels.device)

        def quick_score(pixels: Tensor) -> Tensor:
            """The soft score is the real one for a picture of one window."""
            if record.views == "windows" and pixels.shape[2:] == (record.preprocessing.get("side", 224),) * 2:
                return firewall.soft_margin(pixels) + _SLACK
            return score(pixels)

        smooth = not any(isinstance(part, PipScorer) for part in firewall.detector.parts)
        return Defence(
            score=score,
            soft_score=firewall.soft_margin if smooth else None,
            quick_score=quick_score,
            threshold=None if self.recalibrate else 0.0,
            fpr=record.calibration.fpr,
        )
