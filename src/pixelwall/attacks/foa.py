"""FOA-Attack (Jia et al., 2025): M-Attack, plus optimal transport between clusters of patch tokens."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from pixelwall.attacks.base import Task
from pixelwall.attacks.features import MAttack
from pixelwall.attacks.goals import MatchFeatures
from pixelwall.attacks.loop import Direction
from pixelwall.attacks.region import uniform
from pixelwall.models.surrogates import Features


class FOA(MAttack):
    """Match the class token and the clustered patch tokens, weighting encoders by their progress."""

    name = "foa"
    features: Literal["pooled"] = "pooled"
    clusters: int = Field(default=10, ge=1)
    local_weight: float = Field(default=0.2, ge=0)
    normalise_over: Literal["tokens", "channels"] = "tokens"
    """The authors' code divides each channel by its norm over the tokens."""
    weighting: Literal["previous-step", "whole-image", "equal"] = "previous-step"
    """What an encoder's score is divided by. The paper describes the first; its code does the second.

    Encoders that take turns are not weighted.
    """
    rounds: int = Field(default=10, ge=1)
    """Of k-means and of Sinkhorn. Fixed, since a test for convergence would wait for the device."""

    def likeness(self, seen: Features, reference: Features, generator: torch.Generator) -> Tensor:
        ours, theirs = (self._centres(features.tokens, generator) for features in (seen, reference))
        cosines = theirs @ ours.mT
        local = (transport_plan(cosines.detach(), self.rounds) * cosines).sum(dim=(1, 2))
        return cosine_similarity(seen.summary, reference.summary) + self.local_weight * local

    def direction(self, task: Task) -> Direction:
        if self.take_turns:
            return super().direction(task)
        goal, slopes = task.goal_as(MatchFeatures), self.slopes(task)
        previous: Tensor | None = None

        def direction(pixels: Tensor) -> Tensor:
            nonlocal previous
            scores, gradients = map(torch.stack, zip(*slopes(pixels), strict=True))
            if self.weighting == "whole-image":
                pairs = zip(goal.encode(pixels), goal.reference_features, strict=True)
                previous = torch.stack([self.likeness(*pair, task.generator) for pair in pairs])
            if previous is None or self.weighting == "equal":
                previous = scores
            weights = len(scores) * (scores / (previous + 1e-8)).softmax(dim=0)
            previous = scores
            return goal.sign * (weights[..., None, None, None] * gradients).sum(dim=0)

        return direction

    def _centres(self, tokens: Tensor, generator: torch.Generator) -> Tensor:
        tokens = normalize(tokens, dim=1 if self.normalise_over == "tokens" else 2)
        return normalize(cluster_means(tokens, self.clusters, self.rounds, generator), dim=2)


def cluster_means(tokens: Tensor, count: int, rounds: int, generator: torch.Generator) -> Tensor:
    """K-means on each image's tokens [B,N,D]. The centres [B,K,D] are differentiable means of members."""
    with torch.no_grad():
        count = min(count, tokens.shape[1])
        seeds = uniform(tokens.shape[:2], generator, tokens).topk(count, dim=1).indices
        clusters = torch.arange(count, device=tokens.device).view(1, -1, 1)
        seeded = (seeds[..., None] == torch.arange(tokens.shape[1], device=tokens.device)).to(tokens.dtype)
        shares = seeded
        for _ in range(rounds):
            centres = shares @ tokens
            distances = centres.square().sum(dim=2, keepdim=True) - 2 * centres @ tokens.mT
            members = distances.argmin(dim=1, keepdim=True) == clusters
            sizes = members.sum(dim=2, keepdim=True)
            shares = torch.where(sizes > 0, members / sizes, seeded)
    return shares @ tokens


def transport_plan(cosines: Tensor, rounds: int, temperature: float = 0.1) -> Tensor:
    """Sinkhorn's plan [B,K,K] between uniform marginals, at a cost of one minus the cosine."""
    kernel = ((cosines - 1) / temperature).exp()
    rows = columns = torch.ones_like(kernel[..., :1])
    for _ in range(rounds):
        rows = 1 / (kernel.shape[1] * kernel @ columns)
        columns = 1 / (kernel.shape[2] * kernel.mT @ rows)
    return rows * kernel * columns.mT
