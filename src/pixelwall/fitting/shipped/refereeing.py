"""The third stage of training: the referee, on the windows that the finished scorer is unsure of."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pixelwall.detectors.referee import SPECTRUM, Head, Referee, RefereeConfig
from pixelwall.detectors.window_net import WindowNet
from pixelwall.firewall.sweep import to_levels
from pixelwall.fitting.shipped.examples import Examples

Cases = dict[str, Tensor]
"""For each kind: `<kind>.exhibits`, the `<kind>.scores` to be corrected, and `<kind>.attacked`."""

DOUBTFUL = (-3.0, 5.0)
"""It holds the range of each appeal. A clean window is kept however high it scores."""
_CLEARED = -3.7
_EPOCHS, _BATCH, _RATE, _DECAY = 30, 256, 2e-3, 0.3
_SMOOTHING = 0.02
"""Some attacks do not survive their file history."""


@torch.inference_mode()
def doubtful_cases(
    net: WindowNet,
    kinds: Sequence[str],
    streams: Sequence[Examples],
    pairs: int,
    more_clean: int,
    rng: Generator,
) -> Cases:
    """Draws attacked and clean windows, and keeps the doubtful ones."""
    pictures, labels = [], []
    for index in range(pairs):
        examples = streams[index % len(streams)]
        pair = examples.pair(rng)
        pictures += [pair.attacked, pair.twin, *(examples.clean(rng) for _ in range(more_clean))]
        labels += [pair.kind, *[""] * (1 + more_clean)]
    levels = to_levels([np.asarray(picture) for picture in pictures], next(net.rows.parameters()).device)
    attacked = torch.tensor([[label == kind for kind in kinds] for label in labels], device=levels.device)
    clean = torch.tensor([not label for label in labels], device=levels.device)

    screened = torch.cat([net.pool(net.screen_votes(some)).scores.amax(1) for some in levels.split(8)])
    found: list[tuple[Tensor, ...]] = []
    for rows in (screened > _CLEARED).nonzero()[:, 0].split(4):
        pixels = levels[rows] / 255
        votes = net.reconsidered(pixels, net(pixels))
        scores = net.kind_scores(votes, kinds)
        wanted = (scores > DOUBTFUL[0]) & (clean[rows, None] | attacked[rows] & (scores < DOUBTFUL[1]))
        if (kept := wanted.any(1)).any():
            shown = net.exhibits(pixels[kept], votes[kept], kinds).half()
            found.append((wanted[kept], shown, scores[kept], attacked[rows][kept]))
    wanted, *columns = (torch.cat(column).cpu() for column in zip(*found, strict=True))
    return {
        f"{kind}.{name}": column[wanted[:, index], index]
        for index, kind in enumerate(kinds)
        for name, column in zip(("exhibits", "scores", "attacked"), columns, strict=True)
    }


def fit_referee(kinds: Sequence[str], rounds: Iterable[Cases]) -> Referee:
    rounds = list(rounds)
    cases = {name: torch.cat([each[name] for each in rounds]).float() for name in rounds[0]}
    responses = cases[f"{kinds[0]}.exhibits"].shape[1] - SPECTRUM
    referee = Referee(RefereeConfig(kinds=tuple(kinds), responses=responses))
    for kind, head in zip(kinds, referee.heads, strict=True):
        assert isinstance(head, Head)
        _fit(head, *(cases[f"{kind}.{name}"] for name in ("exhibits", "scores", "attacked")))
    return referee.eval().requires_grad_(False)


def _fit(head: Head, exhibits: Tensor, scores: Tensor, attacked: Tensor) -> None:
    """A logistic regression that starts from the scores, and so learns only what they get wrong."""
    head.centre.copy_(exhibits.mean(0))
    head.scale.copy_(exhibits.std(0, correction=0) + 0.01)
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=_DECAY, fused=True)
    targets, steps = _SMOOTHING + (1 - 2 * _SMOOTHING) * attacked, _EPOCHS * len(scores) // _BATCH
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps)
        rows = torch.randint(len(scores), (_BATCH,))
        optimiser.zero_grad()
        logits = scores[rows] + head(exhibits[rows])
        functional.binary_cross_entropy_with_logits(logits, targets[rows]).backward()
        optimiser.step()
