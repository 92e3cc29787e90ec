"""A classifier's accuracy under each attack, on ImageNet pictures whose names start with their class."""

import json

import torch

from benchmarks.attack_common import Results, clean_paths, load, parser
from benchmarks.clock import now
from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.methods import DEFAULT_CLASSIFIER, make_attack
from pixelwall.models.classifier import load_classifier
from pixelwall.stats.rates import Rate

METHODS = "none noise fgsm bim pgd mim eot-pgd apgd apgd-t deepfool cw fab square"


def main() -> None:
    arguments = parser(__doc__, images=50)
    arguments.add_argument("--model", default=DEFAULT_CLASSIFIER)
    arguments.add_argument("--methods", nargs="+", default=METHODS.split())
    arguments.add_argument("--eps", type=int, nargs="+", default=[8, 1])
    arguments.add_argument("--settings", type=json.loads, default={}, help="JSON, laid over each method's")
    arguments.add_argument("--tf32", action="store_true", help="multiply float32 faster and less exactly")
    args = arguments.parse_args()
    if args.tf32:
        torch.set_float32_matmul_precision("high")
    results, paths = Results(args), clean_paths(args.data, "imagenet", args.use, args.images)
    classifier, clean = load_classifier(args.model, device=args.device, crop=False), load(paths, args.device)
    labels = torch.tensor([int(path.name.partition("_")[0]) for path in paths], device=args.device)
    # Straight from the network, so that the control `none` is checked against something outside the harness.
    plain = classifier.model.model((clean - classifier.model.mean) / classifier.model.std)
    right = plain.argmax(dim=1) == labels
    results.add(right.tolist(), attack="clean", accuracy=str(Rate.of(right.tolist())))
    for eps in args.eps:
        for name in args.methods:
            attack, start = (
                make_attack(name, args.settings),
                now(args.device),
            )
            outcome = run_attack(attack, Misclassify(classifier, labels), clean, eps=eps / 255)
            results.add(
                outcome.success.tolist(),
                attack=name,
                eps=eps,
                accuracy=str(Rate.of((~outcome.success).tolist())),
                median_linf=float(outcome.linf[right].float().median()),
                median_l2=round(float(outcome.l2[right].median()), 3),
                seconds=round(now(args.device) - start, 1),
                settings=attack.model_dump(),
            )


if __name__ == "__main__":
    main()
