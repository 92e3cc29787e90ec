"""The classifier attacks against torchattacks, image by image (`match`), and for speed against it and ART.

Install the peers with `pip install --no-deps torchattacks adversarial-robustness-toolbox six`.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchattacks
from torch import Tensor, nn

from benchmarks.attack_common import Results, clean_paths, load, parser
from benchmarks.clock import now
from pixelwall.attacks.base import Task
from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.methods import make_attack
from pixelwall.attacks.minimal import MinimalAttack
from pixelwall.attacks.region import Region, norms, to_8bit
from pixelwall.models.classifier import load_classifier
from pixelwall.models.surrogates import Surrogate, load_surrogate

STEPS = 10
ATTACKS = ("fgsm", "bim", "pgd", "mim", "eot-pgd", "apgd", "apgd-t", "cw", "deepfool", "fab", "square")


class Logits(nn.Module):
    """A plain float32 module for the peers, optionally cut down to some classes."""

    def __init__(self, surrogate: Surrogate, classes: Tensor | slice = slice(None)) -> None:
        super().__init__()
        self.surrogate, self.classes = surrogate, classes
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.surrogate.model(self.surrogate.normalise(pixels))[:, self.classes]


def equal_settings(name: str, model: nn.Module, eps: float, queries: int) -> tuple[dict[str, Any], Any]:
    """Our settings, and the torchattacks attack with the same ones."""
    if name in ("bim", "pgd", "mim", "eot-pgd"):
        kind = {"bim": "BIM", "pgd": "PGD", "mim": "MIFGSM", "eot-pgd": "EOTPGD"}[name]
        return {"steps": STEPS, "step_size": eps / 4}, getattr(torchattacks, kind)(model, eps, eps / 4, STEPS)
    return {
        "fgsm": ({}, torchattacks.FGSM(model, eps)),
        "apgd": ({"steps": STEPS}, torchattacks.APGD(model, eps=eps, steps=STEPS)),
        "apgd-t": ({"steps": STEPS}, torchattacks.APGDT(model, eps=eps, steps=STEPS, n_classes=10)),
        "cw": ({"c": 1, "steps": 50, "learning_rate": 0.01}, torchattacks.CW(model, c=1, steps=50, lr=0.01)),
        "deepfool": ({"steps": 50}, torchattacks.DeepFool(model, steps=50)),
        "fab": ({"steps": STEPS}, torchattacks.FAB(model, eps=eps, steps=STEPS, n_classes=10)),
        "square": ({"steps": queries}, torchattacks.Square(model, eps=eps, n_queries=queries)),
    }[name]


def compare(
    name: str, model: nn.Module, clean: Tensor, labels: Tensor, *, eps: float, queries: int
) -> dict[str, Any]:
    """Successes on 8-bit images, except `theirs_unrounded`. `only_theirs` counts their success either way."""
    settings, peer = equal_settings(name, model, eps, queries)
    attack, goal = make_attack(name, settings), Misclassify(model, labels)
    eps = 1 if name in ("cw", "deepfool") else eps  # Theirs have no bound.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = peer(clean, labels).detach()
    ours = run_attack(attack, goal, clean, eps=eps)
    saved, unrounded = goal.judge(to_8bit(theirs)).achieved, goal.judge(theirs).achieved
    result = {
        "ours": int(ours.success.sum()),
        "theirs": int(saved.sum()),
        "theirs_unrounded": int(unrounded.sum()),
        "only_ours": int((ours.success & ~saved & ~unrounded).sum()),
        "only_theirs": int((~ours.success & (saved | unrounded)).sum()),
        "equal_values": float((ours.pixels == to_8bit(theirs)).float().mean()),
    }
    if isinstance(attack, MinimalAttack):
        with torch.no_grad():
            found = attack.search(Task(goal, Region.around(clean, eps), torch.Generator(clean.device)))
        order = torch.inf if name == "fab" else 2
        ratios = (norms(found - clean, order) / norms(theirs - clean, order)).flatten()
        result["norm_ratio"] = float(ratios[unrounded & goal.judge(found).achieved].median())
    return result


def match(args: argparse.Namespace, results: Results) -> None:
    """Ten classes, since their DeepFool and FAB take a backward pass for every class."""
    surrogate = load_surrogate(args.model, device=args.device, dtype=torch.float32, size=args.size)
    model = Logits(surrogate, torch.arange(0, 1000, 100, device=args.device))
    clean = load(clean_paths(args.data, "imagenet", args.use, args.images), args.device, args.size)
    labels = model(clean).argmax(dim=1)
    for name in args.methods:
        eps = (args.square_eps if name == "square" else args.eps) / 255
        results.add(attack=name, **compare(name, model, clean, labels, eps=eps, queries=args.queries))


def speed(args: argparse.Namespace, results: Results) -> None:
    """The peers get the frozen model in float32, as one batch. Ours includes rounding and judging."""
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    device, eps = args.device, args.eps / 255
    classifier = load_classifier(args.model, device=device, crop=False)
    model, clean = (
        Logits(classifier.model),
        load(clean_paths(args.data, "imagenet", args.use, args.images), device),
    )
    labels = classifier.predict(clean)
    kind = "gpu" if device.type == "cuda" else "cpu"
    wrapped = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), clean.shape[1:], 1000, clip_values=(0, 1), device_type=kind
    )
    shared = {"eps": eps, "max_iter": STEPS, "batch_size": len(clean), "verbose": False}
    art = {
        "pgd": evasion.ProjectedGradientDescent(wrapped, eps_step=eps / 4, num_random_init=1, **shared),
        "apgd": evasion.AutoProjectedGradientDescent(
            wrapped, eps_step=2 * eps, nb_random_init=1, loss_type="cross_entropy", **shared
        ),
    }

    def run_art(name: str) -> Tensor:
        return torch.from_numpy(art[name].generate(clean.cpu().numpy(), labels.cpu().numpy())).to(device)

    def run_ours(name: str, settings: dict[str, Any], model: Any) -> Tensor:
        return run_attack(make_attack(name, settings), Misclassify(model, labels), clean, eps=eps).pixels

    for each in (classifier, classifier.in_float32()):
        run_ours("fgsm", {}, each)  # Warms up both precisions.
    for name in ("pgd", "apgd"):
        settings, peer = equal_settings(name, model, eps, 0)
        contenders: dict[str, Callable[[], Tensor]] = {
            "ours": partial(run_ours, name, settings, classifier),
            "ours, stop_early": partial(run_ours, name, settings | {"stop_early": True}, classifier),
            "ours, stop_early, float32": partial(run_ours, name, settings | {"stop_early": True}, model),
            "torchattacks": partial(peer, clean, labels),
            "ART": partial(run_art, name),
        }
        seconds, fooled = {who: [] for who in contenders}, {}
        for _ in range(args.repeats):
            for who, contender in contenders.items():
                start = now(device)
                pixels = contender()
                seconds[who].append(now(device) - start)
                fooled[who] = int((classifier.predict(pixels.detach()) != labels).sum())
        for who, times in seconds.items():
            results.add(
                times, attack=name, who=who, seconds=round(statistics.median(times), 3), fooled=fooled[who]
            )


if __name__ == "__main__":
    arguments = parser(__doc__, images=32)
    arguments.add_argument("mode", choices=["match", "speed"])
    arguments.add_argument("--model", default="timm/resnet18.a1_in1k")
    arguments.add_argument("--eps", type=int, default=1)
    arguments.add_argument("--size", type=int, default=64, help="for match")
    arguments.add_argument("--methods", nargs="+", default=ATTACKS, help="for match")
    arguments.add_argument("--queries", type=int, default=200, help="for Square")
    arguments.add_argument("--square-eps", type=int, default=4)
    arguments.add_argument("--repeats", type=int, default=3, help="for speed")
    parsed = arguments.parse_args()
    {"match": match, "speed": speed}[parsed.mode](parsed, Results(parsed))
