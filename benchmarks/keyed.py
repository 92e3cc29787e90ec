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
from cachetools import cached
from torch import Tensor

from benchmarks.attack_common import Results, clean_paths, load, parser
from benchmarks.evasion import EPS, TRIAL_FPR, VICTIM, Ideas, Score, evade
from pixelwall import Firewall
from pixelwall.attacks.adaptive import Adaptive
from pixelwall.attacks.defence import Defence
from pixelwall.attacks.features import FeatureMatching
from pixelwall.attacks.goals import MatchFeatures
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.region import to_8bit
from pixelwall.models.runtime import fast_dtype
from pixelwall.models.surrogates import load_surrogate
from pixelwall.stats.rates import Rate

SUBMISSIONS = (1, 10, 100)
SECRET = "a secret that only the last attacker has"


def digest(image: Tensor) -> bytes:
    return hashlib.sha256(SECRET.encode() + image.cpu().numpy().tobytes()).digest()


def allowed_by(firewall: Firewall) -> Callable[[Tensor], bool]:
    """Remembers its verdicts, as every design is sent the same submissions."""
    return cached({}, key=digest)(lambda image: firewall.scan(image[0]).allowed)


@dataclass(frozen=True)
class Design:
    """The public scan comes first in all of them."""

    allows: Callable[[Tensor], bool]
    checks: tuple[tuple[Score, float], ...] = ()
    purifies: bool = False

    @torch.no_grad()
    def passed(self, image: Tensor) -> Tensor | None:
        """What the model is given of one image [1, 3, side, side], if anything."""
        rng = np.random.default_rng(list(digest(image)))
        if not self.allows(image) or any(s(image, rng) > bar for s, bar in self.checks):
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


def main() -> None:
    options = parser(__doc__, images=20)
    options.add_argument("--steps", type=int, default=40)
    options.add_argument("--attackers", nargs="+", type=int, default=range(5), help="rows of the table")
    args = options.parse_args()
    results, device = Results(args), args.device
    public = Firewall.load(device=device)
    ideas = Ideas(Firewall.load(device=device, dtype=fast_dtype(device)).engine)
    clean, targets = (
        load(clean_paths(args.data, domain, args.use, args.images), device) for domain in ("nips17", "coco")
    )
    goal = MatchFeatures([load_surrogate(VICTIM, device=device, size=224)], clean, targets)

    def check(score: Score) -> tuple[Score, float]:
        rng = np.random.default_rng(1)
        photos = load(clean_paths(args.data, "nips17", "train", 200), device)
        return score, float(
            torch.cat([score(batch, rng) for batch in photos.split(4)]).quantile(1 - TRIAL_FPR)
        )

    keyed, subset, screen = allowed_by(public.keyed(SECRET)), check(ideas.subset), check(ideas.screen)
    designs = {
        "no secret": Design(allowed_by(public)),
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
        "drives the public score down": lambda goal: evade(goal, [ideas.plain], args.steps, purifies=False),
        "aims at an ordinary public score": lambda goal: evade(
            goal, [ideas.ordinary], args.steps, purifies=False
        ),
        "samples secrets": lambda goal: evade(
            goal, [ideas.plain, ideas.subset, ideas.screen], args.steps * 3 // 2
        ),
    }
    for name, design in designs.items():
        results.add(design=name, clean_flagged=str(Rate.of([design.passed(x[None]) is None for x in clean])))
    rows = torch.arange(len(clean), device=device)
    for attacker, attack in (list(attackers.items())[number] for number in args.attackers):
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
