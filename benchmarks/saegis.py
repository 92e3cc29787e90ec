"""Precision, recall and F1 of every `fit` method on SmolVLM-256M, at 2% false alarms.

    python -m benchmarks.saegis DATA --cache DIR [--methods saegis refined] [--detector D]

DATA holds manifest.csv and nips17/. Methods are fitted on 220 clean `train` pictures and one attack's
`dev` images, calibrated on 150 other clean pictures, and tested on pictures 0-99. Activations are computed
once into --cache (7 GB). `--detector` adds a detector from `pixelwall fit`, with its own threshold.
"""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from PIL.Image import Image

from pixelwall.detectors.detector import Detector
from pixelwall.detectors.part import Scorer
from pixelwall.firewall.model_views import ViewScorer
from pixelwall.fitting.evidence import ActivationCache, Evidence
from pixelwall.fitting.methods import METHODS
from pixelwall.fitting.options import FitOptions, saes_for
from pixelwall.fitting.own_attacks import look_alikes
from pixelwall.images.load import load_image
from pixelwall.images.manifest import read_manifest
from pixelwall.models.adapter import Activations
from pixelwall.models.loading import load_model
from pixelwall.sae.trainer import SaeConfig
from pixelwall.stats.calibration import calibrate
from pixelwall.stats.rates import Confusion

MODEL, FPR, FITTED_ON, LOOK_ALIKES = "HuggingFaceTB/SmolVLM-256M-Instruct", 0.02, 220, 88
PROTOCOLS = {"foa": ("foa",), "ssa-cwa": ("ssa-cwa", "foa")}
"""The attack fitted on, and those tested on."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--methods", nargs="*", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--layers", nargs="+", help="instead of each method's own")
    parser.add_argument("--each-layer", action="store_true", help="also fit saegis on each layer alone")
    parser.add_argument("--detector", type=Path)
    parser.add_argument("--latents", type=int, default=SaeConfig().latents)
    parser.add_argument("--k", type=int, default=SaeConfig().k)
    parser.add_argument("--features", type=int)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    adapter = load_model(MODEL, preprocessing={"do_image_splitting": False})
    every_layer = sorted({layer for method in METHODS.values() for layer in method.layers(adapter)})
    rows = [row for row in read_manifest(args.data / "manifest.csv") if row.domain == "nips17"]

    def pictures(kind: str, use: str) -> list[Image]:
        return [load_image(row.path) for row in rows if (row.path.parent.name, row.use) == (kind, use)]

    def cached(name: str, images: Iterable[Image], layers: Sequence[str] = every_layer) -> ActivationCache:
        cache = ActivationCache(args.cache / name)
        return cache.extend(adapter, list(images)[len(cache) :], layers)

    def scores(scorer: Scorer, images: Sequence[Activations]) -> torch.Tensor:
        placed = ViewScorer([scorer], adapter.device, adapter.dtype)
        return torch.stack(
            [placed({name: image[name] for name in placed.layers}).max() for image in images]
        ).cpu()

    def report(
        name: str, source: str, targets: Sequence[str], scorer: Scorer, threshold: float | None = None
    ) -> None:
        threshold = calibrate(scores(scorer, held_out), FPR).threshold if threshold is None else threshold
        alarms = (scores(scorer, test["clean"]) > threshold).tolist()
        for target in targets:
            result = Confusion.of(attacked=(scores(scorer, test[target]) > threshold).tolist(), clean=alarms)
            precision = 100 * result.precision.value if result.precision.total else 0
            figures = f"{precision:.1f} | {100 * result.recall.value:.0f} | {100 * result.f1:.1f}"
            print(f"| {name} | {source} | {target} | {figures} | {result.false_alarms} |", flush=True)

    train = cached("clean-train", pictures("clean", "train"))
    clean, held_out = train[:FITTED_ON], train[FITTED_ON:]
    dev = {kind: cached(f"{kind}-dev", pictures(kind, "dev")) for kind in PROTOCOLS}
    test = {kind: cached(f"{kind}-test", pictures(kind, "test")) for kind in ("clean", *PROTOCOLS)}
    plain = FitOptions(
        sae=SaeConfig(latents=args.latents, k=args.k), features=args.features, device=adapter.device
    )
    runs = [(name, name, args.layers or METHODS[name].layers(adapter)) for name in args.methods]
    runs += [
        (f"saegis, {layer}", "saegis", [layer])
        for layer in METHODS["saegis"].layers(adapter) * args.each_layer
    ]

    print("| method | fitted on | tested on | precision | recall | F1 | false alarms |\n|" + "---|" * 7)
    shared = plain
    for title, name, layers in runs:
        method, negatives, options = METHODS[name], list(clean), plain
        if method.wants_look_alikes:
            negatives += cached(
                "look-alikes", look_alikes(pictures("clean", "train")[:LOOK_ALIKES], 0), layers
            )
        elif name.startswith(("saegis", "reconstruction")):
            options = shared = dataclasses.replace(
                plain, saes={**shared.saes, **saes_for(clean, layers, shared)}
            )
        for source, targets in PROTOCOLS.items() if method.needs_attacks else [("foa", tuple(PROTOCOLS))]:
            scorer = method.fit(Evidence(clean=negatives, attacked=dev[source]), layers, options)
            report(title, source if method.needs_attacks else "clean only", targets, scorer)
    if args.detector:
        detector = Detector.load(args.detector)
        report(
            "--detector",
            "its own",
            list(PROTOCOLS),
            detector.scorers[0],
            detector.record.calibration.threshold,
        )


if __name__ == "__main__":
    main()
