"""Scoring one square window: the K-row scorer votes on each token, and the votes are pooled over regions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.detectors.referee import Referee, exhibits
from pixelwall.detectors.rows import RowScorer
from pixelwall.detectors.screen import Int8Screen, Screen
from pixelwall.detectors.stability import instability
from pixelwall.detectors.window_settings import Appeal, Search, WindowSettings

_TURNS: tuple[Callable[[Tensor], Tensor], ...] = (lambda x: x.flip(3), lambda x: x.flip(2), lambda x: x.mT)
"""Each undoes itself."""


class Pooled(NamedTuple):
    scores: Tensor
    """[windows, searches]: the best region's score, less the offset."""
    positions: Tensor
    """[windows, searches]: that region's index among the search's positions, row by row."""


class Opinions(NamedTuple):
    """What hears the appeals that the settings name."""

    referee: Referee | None = None
    encoder: Callable[[Tensor], Tensor] | None = None


class WindowNet(nn.Module):
    def __init__(
        self,
        backbone: Callable[[Tensor], Mapping[str, Tensor]],
        rows: RowScorer,
        screen: Screen | Int8Screen,
        settings: WindowSettings,
        opinions: Opinions,
    ) -> None:
        super().__init__()
        self.backbone, self.rows, self.screen, self.settings = backbone, rows, screen, settings
        self.kinds, self.opinions = rows.config.kinds, opinions

    def forward(self, pixels: Tensor) -> Tensor:
        """Votes [windows, kinds, grid, grid] on float32 pixels [windows, 3, side, side] in [0, 1]."""
        return self._bounded(token_grid(self.rows(self.backbone(pixels))))

    def reconsidered(self, pixels: Tensor, votes: Tensor, offset: float = 0) -> Tensor:
        """`votes`, with those of doubtful windows replaced by the mean of several looks, then appealed.

        Doubt is judged on scores less `offset`, as the verdict will be.
        """
        scores, (low, high) = self.pool(votes).scores - offset, self.settings.doubt
        shared = scores.new_tensor([s.kind in self.settings.shared for s in self.settings.searches]).bool()
        own, suspect = scores.masked_fill(shared, -math.inf).amax(1), (scores[:, shared] > low).any(1)
        looked = self._looked_again(pixels, votes, (own > low) & (own < high))
        kinds = votes.new_tensor([kind in self.settings.shared for kind in self.kinds]).bool().view(-1, 1, 1)
        votes = torch.where(kinds, self._with_screen(pixels, votes, suspect), looked)
        votes = self._appealed(self.settings.refereed, self._referee, pixels, votes)
        return self._appealed(self.settings.disturbed, self._instability, pixels, votes)

    def without_appeals(self) -> Self:
        settings = self.settings.model_copy(update={"refereed": (), "disturbed": ()})
        return type(self)(self.backbone, self.rows, self.screen, settings, Opinions())

    def exhibits(self, pixels: Tensor, votes: Tensor, kinds: Sequence[str]) -> Tensor:
        """What a referee of these kinds is shown."""
        chosen = votes[:, [self.kinds.index(kind) for kind in kinds]].to(pixels.device)
        return exhibits(pixels, chosen, self.rows.responses(self.backbone(pixels)))

    def kind_scores(self, votes: Tensor, kinds: Sequence[str]) -> Tensor:
        """[windows, kinds]: the best score among each kind's searches."""
        scores, searches = self.pool(votes).scores, self.settings.searches
        return torch.stack([scores[:, [s.kind == kind for s in searches]].amax(1) for kind in kinds], 1)

    def _appealed(
        self,
        appeals: Sequence[Appeal],
        opinion: Callable[[Tensor, Tensor], Tensor],
        pixels: Tensor,
        votes: Tensor,
    ) -> Tensor:
        if not appeals:
            return votes
        low, high, weights, offsets = votes.new_tensor([(*a.between, a.weight, a.offset) for a in appeals]).T
        scores = self.kind_scores(votes, [appeal.kind for appeal in appeals])
        wanted = (scores > low) & (scores < high)
        rows = wanted.any(1).nonzero()[:, 0]
        if not len(rows):
            return votes
        heard = torch.cat([opinion(pixels[some], votes[some]) for some in rows.split(_batch(pixels))])
        changes = votes.new_zeros(len(rows), len(self.kinds))
        changes[:, [self.kinds.index(appeal.kind) for appeal in appeals]] = wanted[rows] * (
            weights * heard.to(votes.device) - offsets
        )
        return votes.index_copy(0, rows, votes[rows] + changes[..., None, None])

    def _referee(self, pixels: Tensor, votes: Tensor) -> Tensor:
        referee = cast(Referee, self.opinions.referee)
        return referee(self.exhibits(pixels, votes, referee.config.kinds))

    def _instability(self, pixels: Tensor, _: Tensor) -> Tensor:
        return instability(cast(Callable[[Tensor], Tensor], self.opinions.encoder), pixels)[:, None]

    def _with_screen(self, pixels: Tensor, votes: Tensor, wanted: Tensor) -> Tensor:
        rows = wanted.nonzero()[:, 0]
        if not len(rows):
            return votes
        second = functional.interpolate(
            self.screen_votes(255 * pixels[rows]), votes.shape[-1], mode="bilinear"
        )
        return votes.index_copy(0, rows, (votes[rows] + second.to(votes.device)) / 2)

    def _looked_again(self, pixels: Tensor, votes: Tensor, wanted: Tensor) -> Tensor:
        doubtful = wanted.nonzero()[:, 0]
        if not len(doubtful):
            return votes
        means = [self._mean_of_looks(pixels[rows], votes[rows]) for rows in doubtful.split(_batch(pixels))]
        return votes.index_copy(0, doubtful.to(votes.device), torch.cat(means))

    def _mean_of_looks(self, pixels: Tensor, first: Tensor) -> Tensor:
        grid = first.shape[-1]
        side = self.settings.side
        # Half a token moves every patch boundary, which changes the votes more than a mirror does.
        shifted = functional.pad(pixels, (side // grid // 2, 0) * 2, mode="reflect")[..., :side, :side]
        turned = self(torch.cat([turn(view) for turn in _TURNS for view in (pixels, shifted)]))
        looks = [turn(votes) for turn, votes in zip(_TURNS, turned.chunk(len(_TURNS)), strict=True)]
        enlarged = functional.interpolate(pixels, self.settings.sides[1], mode="bicubic").clamp(0, 1)
        looks += [first, functional.interpolate(self(enlarged), grid, mode="area")]
        return torch.cat([look.to(first.device) for look in looks]).unflatten(0, (-1, len(first))).mean(0)

    def screen_votes(self, levels: Tensor) -> Tensor:
        return self._bounded(self.screen(levels))

    def evidence(self, votes: Tensor) -> Tensor:
        """Each cell's vote [windows, rows, columns] for its highest kind, less that kind's least offset."""
        offsets = [min(s.offset for s in self.settings.searches if s.kind == kind) for kind in self.kinds]
        return (votes - votes.new_tensor(offsets).view(-1, 1, 1)).amax(1)

    def region_scores(self, votes: Tensor, search: Search, cell: float) -> Tensor:
        """A search's score at each position [windows, rows, columns]. A vote covers `cell` pixels a side."""
        height, width = (min(span(search, cell), size) for size in votes.shape[-2:])
        strips = functional.avg_pool2d(votes[:, self.kinds.index(search.kind)], (height, 1), stride=1)
        return functional.avg_pool2d(strips, (1, width), stride=1) - search.offset

    def pool(self, votes: Tensor) -> Pooled:
        cell = self.settings.side / votes.shape[-1]
        best = [
            self.region_scores(votes, search, cell).flatten(1).max(1) for search in self.settings.searches
        ]
        return Pooled(torch.stack([b.values for b in best], 1), torch.stack([b.indices for b in best], 1))

    def _bounded(self, logits: Tensor) -> Tensor:
        return self.settings.bound * torch.tanh(logits.float() / self.settings.bound)


def _batch(pixels: Tensor) -> int:
    """How many windows to reconsider at once. Each takes several views."""
    return 1 if pixels.device.type == "cpu" else 32


def span(search: Search, cell: float) -> int:
    """The side of a search's region, in cells."""
    return max(1, round(search.side / cell))


def token_grid(layer_scores: Mapping[str, Tensor]) -> Tensor:
    """The mean over layers of token scores [windows, tokens, kinds], as [windows, kinds, grid, grid]."""
    scores = torch.stack(list(layer_scores.values())).float().mean(0)
    return scores.transpose(1, 2).unflatten(2, (math.isqrt(scores.shape[1]), -1))
