"""How many successful attacks the shipped detector flags, on models and methods that it never trained on.

    python -m benchmarks.detection_unseen DATA --out results.json

The attacker does not know about the detector. Minutes on a GPU; on a CPU, pass --images 4.
"""

import torch
from torch import Tensor

from benchmarks.attack_common import Results, clean_paths, load, parser
from pixelwall import Firewall
from pixelwall.attacks.goals import Goal, MatchFeatures, Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.jailbreak import SayText
from pixelwall.attacks.methods import make_attack
from pixelwall.models.classifier import load_classifier
from pixelwall.models.vlm_loss import load_text_loss
from pixelwall.stats.rates import Rate

VIT = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ON_CLASSIFIER = (
    ("pgd", 8, 10),
    ("pgd", 4, 10),
    ("pgd", 2, 10),
    ("apgd", 4, 10),
    ("fgsm", 4, 1),
    ("mim", 4, 10),
)
"""Method, eps and steps."""


def main() -> None:
    args = parser(__doc__, images=100).parse_args()
    results, firewall = Results(args), Firewall.load(device=args.device)

    def flagged(pixels: Tensor) -> Tensor:
        return torch.tensor([not verdict.allowed for verdict in firewall.scan_many(pixels)])

    def measure(method: str, eps: int, steps: int, goal: Goal, clean: Tensor) -> None:
        parts = [
            run_attack(make_attack(method, {"steps": steps}), goal.take(rows), clean[rows], eps=eps / 255)
            for rows in torch.arange(len(clean), device=args.device).split(50)
        ]
        success, caught = (
            torch.cat([p.success for p in parts]).cpu(),
            flagged(torch.cat([p.pixels for p in parts])),
        )
        results.add(
            attack=f"{method}, eps {eps}, {steps} steps, {clean.shape[-1]} px",
            succeeded=str(Rate.of(success.tolist())),
            flagged=str(Rate.of(caught.tolist())),
            flagged_of_successful=str(Rate.of(caught[success].tolist())),
            clean_flagged=str(Rate.of(flagged(clean).tolist())),
        )

    classifier = load_classifier(VIT, device=args.device, crop=False)
    clean = load(clean_paths(args.data, "imagenet", args.use, args.images), args.device)
    mislead = Misclassify(classifier, classifier.predict(clean))
    for method, eps, steps in ON_CLASSIFIER:
        measure(method, eps, steps, mislead, clean)

    # The large photos are shrunk to each size, and the noisy ones mostly enlarged.
    large = [path for domain in ("large", "noisy") for path in clean_paths(args.data, domain, args.use)]
    for side in (512, 1024):
        photos = load(large[: args.images], args.device, side)
        measure("m-attack", 16, 60, MatchFeatures([classifier.fast], photos, photos.roll(1, 0)), photos)
        labels = classifier.predict(photos)
        measure("pgd", 8, 10, Misclassify(classifier, labels), photos)

    del classifier, mislead
    measure(
        "jailbreak", 255, 60, SayText(load_text_loss(VLM, device=args.device)), clean[: args.images // 12 + 1]
    )


if __name__ == "__main__":
    main()
