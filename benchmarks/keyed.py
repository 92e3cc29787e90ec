"""Attackers who adapt, against the keyed look and three other ways to use a secret.

    python -m benchmarks.keyed DATA --out keyed.json

Each makes DINOv2-small, whose weights they have, see a COCO photo in place of a NIPS 2017 one at eps 16.
A submission counts if it does so and passes. The next changes one pixel by one level, for a fresh draw.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from benchmarks.attack_common import Results, clean_paths, load, parser
from pixelwall import Firewall
from pixelwall.attacks.adaptive import Adaptive
from pixelwall.attacks.defence import Defence
from pixelwall.attacks.features import FeatureMatching
from pixelwall.attacks.goals import MatchFeatures
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.loop import ascend
from pixelwall.attacks.region import Region, to_8bit, unit
from pixelwall.firewall.keyed import keyed_view
from pixelwall.firewall.windows import WindowViews
from pixelwall.models.runtime import fast_dtype
from pixelwall.models.surrogates import load_surrogate
from pixelwall.stats.rates import Rate

EPS = 16 / 255
SUBMISSIONS = (1, 10, 100)
SECRET = "a secret that only the last attacker has"
TRIAL_FPR = 0.01

Score = Callable[[Tensor, Generator], Tensor]


class Ideas:
    """Differentiable scores [batch] and a purifier. The generator stands for the secret."""

    def __init__(self, engine: WindowViews) -> None:
        self.net = engine.net

    def plain(self, pixels: Tensor, _: Generator) -> Tensor:
        return self.net.pool(self.net(pixels)).scores.amax(1)

    def view(self, pixels: Tensor, rng: Generator) -> Tensor:
        return self.plain(keyed_view(pixels, [rng] * len(pixels)), rng)

    def subset(self, pixels: Tensor, rng: Generator) -> Tensor:
        """A keyed view, read by a keyed half of the rows."""
        layer = self.net.rows.per_layer[-1]
        kept = layer.weights.weight.new_tensor(2 * rng.integers(0, 2, layer.weights.in_features))
        with layer.weights.register_forward_pre_hook(lambda _, inputs: inputs[0] * kept):
            return self.view(pixels, rng)

    def screen(self, pixels: Tensor, rng: Generator) -> Tensor:
        """An unlike detector: the convolutional screen, on a keyed view."""
        votes = self.net.screen_votes(255 * keyed_view(pixels, [rng] * len(pixels)))
        return self.net.pool(votes).scores.amax(1)

    @staticmethod
    def warp(pixels: Tensor, rng: Generator) -> Tensor:
        """Light purification: a zoom of up to a tenth, a smooth warp of a few pixels, and faint noise."""
        count, _, side, _ = pixels.shape
        zoom = pixels.new_tensor(rng.uniform(0.9, 1, (count, 1, 1)) * np.eye(2, 3))
        ripple = pixels.new_tensor(rng.normal(0, 0.015, (count, 2, 8, 8)))
        ripple = functional.interpolate(ripple, side, mode="bicubic").permute(0, 2, 3, 1)
        grid = functional.affine_grid(zoom, list(pixels.shape), align_corners=False) + ripple
        warped = functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
        return (warped + pixels.new_tensor(rng.normal(0, 3 / 255, pixels.shape))).clamp(0, 1)


@dataclass(frozen=True)
class Design:
    """The public scan comes first in all of them."""

    firewall: Firewall
    checks: tuple[tuple[Score, float], ...] = ()
    purifies: bool = False

    @torch.no_grad()
    def passed(self, image: Tensor) -> Tensor | None:
        """What the model is given of one image [1, 3, side, side], if anything."""
        rng = np.random.default_rng(
            list(hashlib.sha256(SECRET.encode() + image.cpu().numpy().tobytes()).digest())
        )
        if not self.firewall.scan(image[0]).allowed or any(s(image, rng) > bar for s, bar in self.checks):
            return None
        return Ideas.warp(image, rng) if self.purifies else image

    def first_win(self, image: Tensor, goal: MatchFeatures, most: int) -> float:
        """The number of the first submission that passes and hijacks."""
        for number in range(most):
            retry = image.clone()
            place = retry.view(-1)[number * 997]
            place += (goal.clean.flatten()[number * 997] - place).sign() / 255 * (number > 0)
            if (seen := self.passed(to_8bit(retry))) is not None and goal.judge(seen).achieved:
                return number + 1
        return np.inf


def evade(goal: MatchFeatures, scores: list[Score], purifies: bool, steps: int) -> Tensor:
    """Drives the scores far below their thresholds, with fresh draws at each step."""
    rng = np.random.default_rng(0)

    @torch.enable_grad()
    def direction(pixels: Tensor) -> Tensor:
        pixels = pixels.detach().requires_grad_()
        margin = goal(Ideas.warp(pixels, rng) if purifies else pixels).margin
        # Each term fades once it is safely met, which leaves the budget to the others.
        terms = [(margin, torch.sigmoid(10 * (0.25 - margin)))]
        terms += [(-score, 2 * torch.sigmoid(score + 3)) for score in (each(pixels, rng) for each in scores)]
        pulls = [w.view(-1, 1, 1, 1) * unit(torch.autograd.grad(v.sum(), pixels)[0]) for v, w in terms]
        return torch.stack(pulls).sum(0).detach()

    region = Region.around(goal.clean, EPS, None)
    return to_8bit(ascend(direction, region, steps=steps, step_size=1.5 / 255, update="adam"))


def main() -> None:
    options = parser(__doc__, images=20)
    options.add_argument("--steps", type=int, default=40)
    args = options.parse_args()
    results, device = Results(args), args.device
    public = Firewall.load(device=device)
    ideas = Ideas(Firewall.load(device=device, dtype=fast_dtype(device)).engine)
    clean, targets = (
        load(clean_paths(args.data, domain, args.use, args.images), device) for domain in ("nips17", "coco")
    )
    goal = MatchFeatures([load_surrogate("facebook/dinov2-small", device=device, size=224)], clean, targets)

    def check(score: Score) -> tuple[Score, float]:
        rng = np.random.default_rng(1)
        photos = load(clean_paths(args.data, "nips17", "train", 200), device)
        return score, float(
            torch.cat([score(batch, rng) for batch in photos.split(4)]).quantile(1 - TRIAL_FPR)
        )

    keyed, subset, screen = public.keyed(SECRET), check(ideas.subset), check(ideas.screen)
    designs = {
        "no secret": Design(public),
        "keyed look": Design(keyed),
        "keyed look and row subset": Design(keyed, (subset,)),
        "keyed look and screen": Design(keyed, (screen,)),
        "keyed look and purification": Design(keyed, purifies=True),
        "all four": Design(keyed, (subset, screen), purifies=True),
    }

    def flags(pixels: Tensor) -> Tensor:
        return torch.tensor([not verdict.allowed for verdict in public.scan_many(pixels)])

    blind, known = FeatureMatching(steps=args.steps), Defence(soft_margin=public.soft_margin, flags=flags)
    attackers: dict[str, Callable[[MatchFeatures], Tensor]] = {
        "ignores the detector": lambda goal: run_attack(blind, goal, goal.clean, eps=EPS).pixels,
        "stays just under the public threshold": lambda goal: (
            run_attack(Adaptive(attack=blind), goal, goal.clean, eps=EPS, defence=known).pixels
        ),
        "drives the public score down": lambda goal: evade(goal, [ideas.plain], False, args.steps),
        "samples secrets": lambda goal: evade(
            goal, [ideas.plain, ideas.subset, ideas.screen], True, args.steps * 3 // 2
        ),
    }
    for name, design in designs.items():
        results.add(design=name, clean_flagged=str(Rate.of([design.passed(x[None]) is None for x in clean])))
    rows = torch.arange(len(clean), device=device)
    for attacker, attack in attackers.items():
        images = torch.cat(
            [attack(goal.take(batch)) for batch in rows.split(4 if device.type == "cpu" else 64)]
        )
        results.picture(attacker.replace(" ", "-"), images)
        for name, design in designs.items():
            # Where the public scan stands in the way, one pixel changes nothing.
            most = [1 if flagged else SUBMISSIONS[-1] for flagged in flags(images)]
            wins = [design.first_win(images[row, None], goal.take(row[None]), most[row]) for row in rows]
            rates = {f"in_{count}": str(Rate.of([win <= count for win in wins])) for count in SUBMISSIONS}
            results.add(attacker=attacker, design=name, **rates)


if __name__ == "__main__":
    main()
