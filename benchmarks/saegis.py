"""Precision, recall and F1 of every `fit` method on SmolVLM-256M, at 2% false alarms.

    python -m benchmarks.saegis DATA --cache DIR [--methods saegis refined] [--detector D]

DATA holds manifest.csv and nips17/. Methods are fitted on 220 clean `train` pictures and one attack's
`dev` images, calibrated on 150 other clean pictures, and tested on pictures 0-99. Activations are computed
once into --cache (7 GB). `--detector` adds a detector from `pixelwall fit`, with its own threshold.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from PIL.Image import Image
from sklearn.metrics import roc_auc_score

from pixelwall.detectors.count import CountScorer
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.part import Scorer
from pixelwall.detectors.rows import RowScorer
from pixelwall.firewall.model_views import ViewScorer
from pixelwall.fitting.evidence import ActivationCache, Evidence
from pixelwall.fitting.methods import METHODS
from pixelwall.fitting.options import FitOptions, saes_for
from pixelwall.fitting.own_attacks import look_alikes
from pixelwall.fitting.textures import textured
from pixelwall.images.load import load_image
from pixelwall.images.manifest import read_manifest
from pixelwall.models.adapter import Activations
from pixelwall.models.loading import load_model
from pixelwall.sae.trainer import SaeConfig
from pixelwall.stats.calibration import calibrate
from pixelwall.stats.rates import Confusion

MODEL, FPR, FITTED_ON, LOOK_ALIKES = "HuggingFaceTB/SmolVLM-256M-Instruct", 0.02, 220, 44
COMPARED = ("saegis", "saegis-before-topk", "dense", "dense-ensemble", "pip", "reconstruction", "refined")
PROTOCOLS = {"foa": ("foa",), "ssa-cwa": ("ssa-cwa", "foa")}
"""The attack fitted on, and those tested on."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--methods", nargs="*", default=COMPARED, choices=list(METHODS))
    parser.add_argument("--layers", nargs="+", help="instead of each method's own")
    parser.add_argument(
        "--each-layer", action="store_true", help="also report each layer of an ensemble alone"
    )
    parser.add_argument("--detector", type=Path)
    parser.add_argument("--latents", type=int, default=SaeConfig().latents)
    parser.add_argument("--k", type=int, default=SaeConfig().k)
    parser.add_argument("--features", type=int)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    adapter = load_model(MODEL, preprocessing={"do_image_splitting": False})
    every_layer = sorted(
        args.layers or {layer for name in args.methods for layer in METHODS[name].layers(adapter)}
    )
    every_layer += Detector.load(args.detector).scorers[0].layers if args.detector else ()
    rows = [row for row in read_manifest(args.data / "manifest.csv") if row.domain == "nips17"]

    def pictures(kind: str, use: str) -> list[Image]:
        return [load_image(row.path) for row in rows if (row.path.parent.name, row.use) == (kind, use)]

    def cached(name: str, images: Iterable[Image], layers: Sequence[str] = every_layer) -> ActivationCache:
        cache = ActivationCache(args.cache / name)
        if cache and not set(layers) <= set(cache[0]):
            raise SystemExit(f"{cache.folder} was made for other layers; give another --cache")
        return cache.extend(adapter, list(images)[len(cache) :], layers)

    @torch.no_grad()
    def scores(scorer: Scorer, images: Sequence[Activations]) -> dict[str, torch.Tensor]:
        """The images' scores under "", and for a count, each layer's own. Eq. 5 is their mean."""
        placed = ViewScorer([scorer], adapter.device, adapter.dtype)
        views = ({name: image[name].to(adapter.device) for name in placed.layers} for image in images)
        if not isinstance(scorer, CountScorer | RowScorer):
            return {"": torch.cat([placed(view) for view in views]).cpu()}
        per_view = ([layer.mean() for layer in placed.scorers[0](view).values()] for view in views)
        means = torch.stack(list(map(torch.stack, per_view))).cpu()
        alone = {f", {name} alone": column for name, column in zip(scorer.layers, means.T, strict=True)}
        return {"": means.mean(1)} | (alone if args.each_layer else {})

    def report(
        name: str, source: str, targets: Sequence[str], scorer: Scorer, fixed: float | None = None
    ) -> None:
        found = {kind: scores(scorer, test[kind]) for kind in ("clean", *targets)}
        if fixed is None:
            rules = {part: calibrate(values, FPR) for part, values in scores(scorer, held_out).items()}
            floor = METHODS[name].least_threshold
            thresholds = {
                part: rule.threshold if floor is None else max(rule.threshold, floor)
                for part, rule in rules.items()
            }
        else:
            thresholds = {"": fixed}
        for (part, threshold), target in itertools.product(thresholds.items(), targets):
            attacked, clean = (found[kind][part] for kind in (target, "clean"))
            result = Confusion.of(
                attacked=(attacked > threshold).tolist(), clean=(clean > threshold).tolist()
            )
            precision = 100 * result.precision.value if result.precision.total else 0
            figures = f"{precision:.1f} | {100 * result.recall.value:.0f} | {100 * result.f1:.1f}"
            area = roc_auc_score([0] * len(clean) + [1] * len(attacked), torch.cat([clean, attacked]))
            print(
                f"| {name}{part} | {source} | {target} | {figures} | {area:.3f} | {result.false_alarms} |",
                flush=True,
            )

    train = cached("clean-train", pictures("clean", "train"))
    clean, held_out = train[:FITTED_ON], train[FITTED_ON:]
    dev = {kind: cached(f"{kind}-dev", pictures(kind, "dev")) for kind in PROTOCOLS}
    test = {kind: cached(f"{kind}-test", pictures(kind, "test")) for kind in ("clean", *PROTOCOLS)}
    plain = FitOptions(
        sae=SaeConfig(latents=args.latents, k=args.k), features=args.features, device=adapter.device
    )

    print("| method | fitted on | tested on | precision | recall | F1 | AUC | false alarms |\n|" + "---|" * 8)
    shared = plain
    for name in args.methods:
        layers = args.layers or METHODS[name].layers(adapter)
        method, negatives, options = METHODS[name], list(clean), plain
        if method.wants_look_alikes:
            negatives += cached(
                "look-alikes", look_alikes(pictures("clean", "train")[:LOOK_ALIKES], 0), layers
            )
            negatives += cached("clean-textured", textured(pictures("clean", "train"), 0), layers)
        elif name.startswith(("saegis", "reconstruction")):
            options = shared = dataclasses.replace(
                plain, saes={**shared.saes, **saes_for(clean, layers, shared)}
            )
        for source, targets in PROTOCOLS.items() if method.needs_attacks else [("foa", tuple(PROTOCOLS))]:
            attacked = list(dev[source])
            if method.wants_look_alikes:
                attacked += cached(f"{source}-textured", textured(pictures(source, "dev"), 0), layers)
            scorer = method.fit(Evidence(clean=negatives, attacked=attacked), layers, options)
            report(name, source if method.needs_attacks else "clean only", targets, scorer)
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
