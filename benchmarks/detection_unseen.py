"""How many successful attacks the shipped detector flags, on models and methods that it never trained on.

    python -m benchmarks.detection_unseen DATA --out results.json

The attacker does not know about the detector. It takes twenty minutes on one core. The attacked
images are kept beside the results, so that a second run only scans them.
"""

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.attack_common import Results, clean_paths, load, parser
from pixelwall import Firewall
from pixelwall.attacks.goals import Goal, MatchFeatures, Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.jailbreak import SayText
from pixelwall.attacks.methods import make_attack
from pixelwall.models.classifier import load_classifier
from pixelwall.models.runtime import fast_dtype
from pixelwall.models.vlm_loss import load_text_loss
from pixelwall.stats.rates import Rate
from pixelwall.store.folder import write_atomic

VIT = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ON_CLASSIFIER = (
    ("pgd", 4, 10, 1),
    ("pgd", 2, 10, 1),
    ("fgsm", 4, 1, 1),
    ("apgd", 4, 10, 2),
    ("mim", 4, 10, 2),
)
"""Method, eps, steps, and the stride through the images."""


def main() -> None:
    args = parser(__doc__, images=100).parse_args()
    results, firewall = Results(args), Firewall.load(device=args.device)

    batch = 5 if args.device.type == "cpu" else 50

    plain = Firewall.load(device=args.device, dtype=fast_dtype(args.device))

    def flagged(pixels: Tensor, firewall: Firewall = firewall) -> Tensor:
        return torch.tensor([not verdict.allowed for verdict in firewall.scan_many(pixels)])

    def measure(method: str, eps: int, steps: int, goal: Goal, clean: Tensor) -> None:
        name = f"{method}, eps {eps}, {steps} steps, {clean.shape[-1]} px"
        kept = args.out.with_suffix("") / f"{name}, {len(clean)} {args.use}.safetensors"
        if not kept.exists():
            parts = [
                run_attack(make_attack(method, {"steps": steps}), goal.take(rows), clean[rows], eps=eps / 255)
                for rows in torch.arange(len(clean), device=args.device).split(batch)
            ]
            made = {
                key: torch.cat([getattr(p, key) for p in parts]).contiguous() for key in ("levels", "success")
            }
            write_atomic(kept, safetensors.torch.save(made))
        made = safetensors.torch.load_file(kept)
        success, caught = made["success"], flagged(made["levels"] / 255)
        results.add(
            attack=name,
            succeeded=str(Rate.of(success.tolist())),
            flagged=str(Rate.of(caught.tolist())),
            flagged_of_successful=str(Rate.of(caught[success].tolist())),
            without_short_cuts=str(Rate.of(flagged(made["levels"] / 255, plain)[success].tolist())),
            clean_flagged=str(Rate.of(flagged(clean).tolist())),
        )

    classifier = load_classifier(VIT, device=args.device, crop=False)
    clean = load(clean_paths(args.data, "imagenet", args.use, args.images), args.device)
    mislead = Misclassify(classifier, classifier.predict(clean))
    for method, eps, steps, stride in ON_CLASSIFIER:
        rows = torch.arange(0, len(clean), stride, device=args.device)
        measure(method, eps, steps, mislead.take(rows), clean[rows])

    large = clean_paths(args.data, "large", args.use)
    for side in (512, 1024):
        photos = load(large[: args.images], args.device, side)
        measure("m-attack", 16, 30, MatchFeatures([classifier.fast], photos, photos.roll(1, 0)), photos)
        labels = classifier.predict(photos)
        measure("pgd", 8, 10, Misclassify(classifier, labels), photos)

    del classifier, mislead
    measure(
        "jailbreak", 255, 20, SayText(load_text_loss(VLM, device=args.device)), clean[: args.images // 25 + 1]
    )


if __name__ == "__main__":
    main()
