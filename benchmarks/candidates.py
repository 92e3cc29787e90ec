"""Compares the rebuild's candidate scorers on `dev` rows, each at 1% false alarms on the clean ones.

    python -m benchmarks.candidates DATA work/candidates

One look at the picture stretched to 224 px, with the mean over all tokens: the scorers alone.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.scenes import rows_of
from pixelwall import load_image
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.window_net import token_grid
from pixelwall.detectors.window_settings import WindowSettings
from pixelwall.firewall.backbone_cache import plain_backbone
from pixelwall.firewall.sweep import to_levels
from pixelwall.fitting.distortions import greyscale, resaved
from pixelwall.images.views import View, whole_view
from pixelwall.models.runtime import fast_dtype, pick_device
from pixelwall.stats.calibration import calibrate
from pixelwall.stats.rates import Rate


@torch.inference_mode()
def scores_of(detector: Detector, groups: dict[str, list[View]]) -> dict[str, np.ndarray]:
    record, device = detector.record, pick_device()
    settings, scorer = WindowSettings.model_validate(record.preprocessing), detector.scorers[0]
    backbone = plain_backbone(detector, settings, device, fast_dtype(device))
    scorer.to(device, fast_dtype(device))

    def score(view: View) -> float:
        # Every candidate was fitted on standardised tokens; the count does not do that itself.
        tokens = backbone(to_levels([view], device) / 255)
        tokens = {name: torch.nn.functional.layer_norm(t, t.shape[-1:]) for name, t in tokens.items()}
        return token_grid(scorer(tokens))[0, 0].mean().item()

    return {name: np.array([score(view) for view in views]) for name, views in groups.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("candidates", type=Path)
    args = parser.parse_args()
    groups: dict[str, list[View]] = {}
    for row in rows_of(args.data, "dev"):
        picture = load_image(row.path)
        name = "clean" if row.label == "clean" else row.path.parent.name
        groups.setdefault(name, []).append(whole_view(picture, 224))
        if name == "foa":
            twin = load_image(row.path.parents[1] / "clean" / row.path.name)
            harder = {
                "JPEG 75": resaved(picture, "JPEG", quality=75),
                "JPEG 50": resaved(picture, "JPEG", quality=50),
                "greyscale": greyscale(picture),
                "quarter strength": Image.blend(twin, picture, 0.25),
            }
            for change, changed in harder.items():
                groups.setdefault(f"foa, {change}", []).append(whole_view(changed, 224))
    for folder in sorted(args.candidates.iterdir()):
        scores = scores_of(Detector.load(folder), groups)
        threshold = calibrate(scores["clean"], 0.01).threshold
        rates = (f"{name} {Rate.of(values > threshold)}" for name, values in scores.items())
        print(f"{folder.name:14}", " | ".join(rates), flush=True)


if __name__ == "__main__":
    main()
