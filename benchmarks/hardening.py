"""Whether a private refit or adversarial training stops an attacker who samples secrets.

    python -m benchmarks.hardening DATA --out hardening.json

The defaults take an hour on one core. On a GPU, raise every size.

Both train a copy of the screen, on `train` photos, to find hijacks that slip past the detector. It is then
one more check on a keyed view, on top of the detector and a keyed warp of all traffic. An attacker who knows
of it has the adversarially trained weights, or four refits of their own.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from benchmarks.attack_common import Results, clean_paths, load, parser
from benchmarks.evasion import TRIAL_FPR, VICTIM, Ideas, Score, evade
from pixelwall import Firewall
from pixelwall.attacks.goals import MatchFeatures
from pixelwall.detectors.screen import Screen
from pixelwall.firewall.keyed import keyed_view
from pixelwall.fitting.shipped.descent import in_fast_dtype
from pixelwall.models.runtime import fast_dtype
from pixelwall.models.surrogates import load_surrogate
from pixelwall.stats.rates import Rate

SAMPLED_REFITS, CALIBRATED_ON = 4, 200
RATE, NOISE = 3e-4, 8 / 255
REPLIES = 3
"""Steps that a stored attack takes against the latest weights, each time that it is trained on."""


class Guard:
    """A screen that learns to tell attacks from their clean twins, which are noisy at times."""

    def __init__(self, screen: Screen, seed: int) -> None:
        self.screen, self.rng = copy.deepcopy(screen).float().requires_grad_(), np.random.default_rng(seed)
        self.optimiser, self.bar = torch.optim.AdamW(self.screen.parameters(), RATE), 0.0

    def __call__(self, pixels: Tensor, rng: Generator) -> Tensor:
        view = keyed_view(pixels, [rng] * len(pixels))
        with in_fast_dtype(pixels.device):
            return self.screen(255 * view)[:, 0].float().mean((1, 2)) - self.bar

    def learn(self, attacked: Tensor, clean: Tensor, progress: float) -> None:
        spread = clean.new_tensor(self.rng.uniform(-NOISE, NOISE, (len(clean), 1, 1, 1))).relu()
        noisy = (clean + spread * torch.randn_like(clean)).clamp(0, 1)
        guilty, innocent = self(torch.cat([attacked, noisy]), self.rng).chunk(2)
        self.optimiser.param_groups[0]["lr"] = RATE * min(20 * progress, 1, 3 * (1 - progress))
        self.optimiser.zero_grad()
        (functional.softplus(-guilty) + functional.softplus(innocent)).mean().backward()
        self.optimiser.step()

    @torch.no_grad()
    def calibrate(self, clean: Tensor) -> None:
        self.bar += float(self(clean, self.rng).quantile(1 - TRIAL_FPR))


def main() -> None:
    options = parser(__doc__, images=20)
    options.add_argument("--steps", type=int, default=60, help="of each measured attack")
    options.add_argument("--rounds", type=int, default=300, help="of each guard's training")
    options.add_argument("--photos", type=int, default=96, help="to train on")
    options.add_argument("--batch", type=int, default=8)
    args = options.parse_args()
    torch.manual_seed(0)
    results, device, rng = Results(args), args.device, np.random.default_rng(0)
    ideas = Ideas(Firewall.load(device=device, dtype=fast_dtype(device)).engine)
    public, victim = [ideas.plain, ideas.view], load_surrogate(VICTIM, device=device, size=224)

    paths = clean_paths(args.data, "nips17", "train") + clean_paths(args.data, "coco", "train")
    photos = load(
        [paths[index] for index in rng.permutation(len(paths))[: args.photos + CALIBRATED_ON]], device
    )
    photos, spare = photos[: args.photos], photos[args.photos :]
    practice = MatchFeatures([victim], photos, photos.roll(1, 0))

    def attack(goal: MatchFeatures, scores: Sequence[Score], steps: int, eps: int = 16) -> Tensor:
        batches = torch.arange(len(goal.clean), device=device).split(args.batch)
        return torch.cat([evade(goal.take(rows), scores, steps, eps=eps / 255) for rows in batches])

    stored = attack(practice, public, args.steps // 2)

    def trained(seed: int, *, adversarially: bool) -> Guard:
        guard, attacks = Guard(ideas.net.screen, seed), stored.clone()
        # A refit's secret also picks the half of the photos that it learns from.
        own = guard.rng.permutation(len(photos))[: None if adversarially else len(photos) // 2]
        for step in range(args.rounds):
            rows = torch.tensor(guard.rng.permutation(own)[: args.batch], device=device)
            if adversarially:
                scores = [public[step % len(public)], guard]
                attacks[rows] = evade(practice.take(rows), scores, REPLIES, start=attacks[rows], seed=step)
            guard.learn(attacks[rows], photos[rows], (step + 0.5) / args.rounds)
        guard.calibrate(spare)
        return guard

    clean, targets = (
        load(clean_paths(args.data, domain, args.use, args.images), device) for domain in ("nips17", "coco")
    )
    goal = MatchFeatures([victim], clean, targets)

    @torch.no_grad()
    def report(name: str, images: Tensor, checks: Sequence[Score], eps: int) -> None:
        """Zero is the bar of a guard, and stricter than the detector's."""
        secret = np.random.default_rng(1)
        hijacks = goal.judge(Ideas.warp(images, secret)).achieved
        passes, quiet = (
            torch.stack([check(each, secret) for check in checks]).amax(0) < 0 for each in (images, clean)
        )
        rates = {"unseen": hijacks & passes, "hijacks": hijacks, "clean_flagged": ~quiet}
        results.add(design=name, eps=eps, **{key: str(Rate.of(hits.tolist())) for key, hits in rates.items()})

    unaware = {eps: attack(goal, public, args.steps, eps) for eps in (4, 8, 16)}
    for eps, images in unaware.items():
        report("no guard", images, public, eps)

    private, *sampled = (trained(seed, adversarially=False) for seed in range(1 + SAMPLED_REFITS))
    report("private refit, attacker unaware", unaware[16], [*public, private], 16)
    report("private refit", attack(goal, public + sampled, args.steps), [*public, private], 16)

    checks = [*public, trained(0, adversarially=True)]
    report("adversarial training, attacker unaware", unaware[16], checks, 16)
    for eps in (16, 8):
        report("adversarial training", attack(goal, checks, args.steps, eps), checks, eps)


if __name__ == "__main__":
    main()
