"""What the class-token detector and the gates add to a model's forward pass."""

import argparse
import statistics
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.clock import now
from pixelwall import load_image, protect
from pixelwall.detectors.detector import Detector
from pixelwall.images.walk import find_images
from pixelwall.models.loading import load_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", type=Path, help="from `pixelwall fit --method attention-gating`")
    parser.add_argument("clean", type=Path, help="a folder of clean images")
    parser.add_argument("attacked", type=Path, help="a folder of attacked images")
    options = parser.parse_args()
    detector = Detector.load(options.detector)
    adapter = load_model(detector.record.model.id)
    guard = protect(adapter.model, detector, action="repair", method="gates")
    for folder in (options.clean, options.attacked):
        times: dict[str, list[float]] = {"unguarded": [], "passed": [], "gated": []}
        for path in find_images(folder):
            pixels = adapter.inputs([load_image(path)])["pixel_values"]
            for guarded in (False, True):
                with torch.no_grad(), guard if guarded else nullcontext():
                    start = now(adapter.device)
                    adapter.model(pixels)
                    took = now(adapter.device) - start
                times[("gated" if guard.repaired else "passed") if guarded else "unguarded"].append(took)
        medians = (
            f"{name} {1000 * statistics.median(each):.1f} ms ({len(each)})"
            for name, each in times.items()
            if each
        )
        print(f"{folder}: {', '.join(medians)}")
