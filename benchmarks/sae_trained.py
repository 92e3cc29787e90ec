"""SAEgis's SAE stage with a trained SAE of the paper's size, on clean and attacked pictures.

    python -m benchmarks.sae_trained DATA [--steps 80] [--layer vision.4.mlp]

The exact path's cost depends on how many latents lie near a token's k-th, which random weights do not show.
The SAE is trained on SmolVLM-256M with 40 clean pictures, and its features are chosen with 10 FOA images.
It is timed on four other pictures of each kind.
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.clock import race
from benchmarks.sae_speed import LATENTS, Contenders, K, speed_ups
from benchmarks.saegis import MODEL
from benchmarks.scenes import rows_of
from pixelwall.fitting.evidence import Evidence
from pixelwall.fitting.options import FitOptions, saes_for
from pixelwall.fitting.published import select_features
from pixelwall.images.load import load_image
from pixelwall.models.adapter import Activations
from pixelwall.models.loading import load_model
from pixelwall.sae.trainer import SaeConfig

TIMED = 4


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--layer", default="vision.4.mlp")
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args()
    adapter = load_model(MODEL, preprocessing={"do_image_splitting": False}, device=args.device)

    def activations(kind: str, use: str, count: int) -> list[Activations]:
        paths = [row.path for row in rows_of(args.data, use) if row.path.parent.match(f"nips17/{kind}")]
        return [adapter.activations([load_image(path)], [args.layer])[0] for path in paths[:count]]

    clean, attacked = activations("clean", "train", 40 + TIMED), activations("foa", "dev", 10 + TIMED)
    evidence = Evidence(clean=clean[:-TIMED], attacked=attacked[:-TIMED])
    options = FitOptions(sae=SaeConfig(latents=LATENTS, k=K, steps=args.steps), device=adapter.device)
    saes = saes_for(evidence.clean, [args.layer], options)
    contenders = Contenders(saes, select_features(evidence, saes, options), adapter.device)
    for kind, images in (("clean", clean), ("attacked", attacked)):
        for image in images[-TIMED:]:
            times = speed_ups(race(contenders.jobs(image), adapter.device, 3))
            print(kind, json.dumps(times | contenders.agreement(image)), flush=True)


if __name__ == "__main__":
    main()
