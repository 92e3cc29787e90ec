"""Counts the selected latents that survive top-k, without the full product of tokens and latents.

A latent survives if fewer than k others beat it. The selected ones are computed in full, and an 8-bit product
puts nearly every rival clearly above or below them. A rival that is too near to call is multiplied out only
if the outcome hangs on it.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.models import int8
from pixelwall.sae.int8_encoder import Int8Encoder, Rough

_REACH = 4.5
"""How near is too near to call, in standard deviations of the rounding error."""
_GROUPS = 16
"""Times k. The k-th largest of this many groups' maxima is close below the k-th largest of all."""
_CROWD = 12
"""With rivals for more than one in this many latents, the full product is quicker."""
_MOST_THREADS = 8
_CHUNK = 256
"""Tokens at a time. The sort keys in `_winners` have 8 bits for a token, and 24 for a latent."""


class SurvivorCounter:
    """For one encoder on a CPU. It keeps copies, so make a new one if the weights change."""

    def __init__(self, weight: Tensor, bias: Tensor, selected: Tensor, k: int) -> None:
        self._weight, self._bias, self._k = weight.detach(), bias.detach(), k
        self._encoder = Int8Encoder(self._weight, self._bias)
        self._selected, self._columns = selected.numpy(), selected.cumsum(0).numpy() - 1
        self._selected_rows = self._weight[selected], self._bias[selected]

    @staticmethod
    def pays(weight: Tensor, k: int) -> bool:
        """Sifting rivals takes one thread, and about as long for a small SAE as 8 bits save."""
        large = 256 * k <= len(weight) <= 1 << 24
        return large and int8.available(weight.device) and torch.get_num_threads() <= _MOST_THREADS

    def __call__(self, centred: Tensor) -> tuple[Tensor, Tensor]:
        """The count for tokens [tokens, width], and whether it holds. Where not, take the full product."""
        chunks = centred.to(self._weight.dtype).split(_CHUNK)
        with np.errstate(all="ignore"):  # A token that is not finite ends up unsettled.
            counts, settled = (np.concatenate(part) for part in zip(*map(self._count, chunks), strict=True))
        return torch.from_numpy(counts).float(), torch.from_numpy(settled)

    def _count(self, tokens: Tensor) -> tuple[np.ndarray, np.ndarray]:
        rough = self._encoder(tokens)
        own = functional.linear(tokens, *self._selected_rows).float().numpy() * rough.gain[:, None]
        kth = self._at_most_kth(rough.latents)
        reach = _REACH * self._encoder.noise(rough.length, kth)
        hopeful = own > np.maximum(kth - reach, 0)[:, None]
        floor = np.where(hopeful, own, np.inf).min(1, initial=np.inf) - reach
        settled = (floor > 0) & np.isfinite(rough.length)
        owners, latents = _at_or_above(rough.latents, np.where(settled, floor, np.inf))
        rivals = np.bincount(owners, minlength=len(tokens))
        settled &= rivals <= len(self._weight) // _CROWD
        contested = (rivals > self._k) & settled
        winners = self._winners(tokens, rough, own, owners[contested[owners]], latents[contested[owners]])
        return np.where(contested, np.bincount(winners, minlength=len(tokens)), hopeful.sum(1)), settled

    def _at_most_kth(self, latents: Tensor) -> np.ndarray:
        """If it is positive, each token has k latents that reach it."""
        # Positive floats sort as their bits do, and integers are quicker to compare.
        bits, groups = latents.view(torch.int16), _GROUPS * self._k
        peaks = bits[:, : bits.shape[1] // groups * groups].unflatten(1, (-1, groups)).amax(1)
        kth = np.partition(peaks.numpy(), -self._k)[:, -self._k]
        return torch.from_numpy(kth).view(torch.bfloat16).float().numpy()

    def _winners(
        self, tokens: Tensor, rough: Rough, own: np.ndarray, owners: np.ndarray, latents: np.ndarray
    ) -> np.ndarray:
        """The token of each selected latent that is in the top k, among rivals listed token by token."""
        values = rough.latents.take(torch.from_numpy(owners * len(self._weight) + latents)).float().numpy()
        slack = _REACH * self._encoder.noise(rough.length[owners], values, latents)
        chosen = np.flatnonzero(self._selected[latents])
        holders = owners[chosen]
        values[chosen], slack[chosen] = own[holders, self._columns[latents[chosen]]], 0
        kth_places = np.searchsorted(owners, holders) + self._k - 1

        def survives(values: np.ndarray) -> np.ndarray:
            # One sort of integers: by token, then by falling value, and equal values by latent.
            falling = (2**31 - 1) - values.clip(0).view(np.int32).astype(np.int64)
            keys = owners << 55 | falling << 24 | latents
            return keys[chosen] <= np.sort(keys)[kth_places]

        low, high = values - slack, values + slack
        doubtful = chosen[survives(low) & ~survives(high)]
        top, bottom = np.full((2, len(tokens)), [[-np.inf], [np.inf]], np.float32)
        np.maximum.at(top, owners[doubtful], values[doubtful])
        np.minimum.at(bottom, owners[doubtful], values[doubtful])
        near = np.flatnonzero((low <= top[owners]) & (high >= bottom[owners]) & (slack > 0))
        values[near] = self._multiplied_out(tokens, owners[near], latents[near]) * rough.gain[owners[near]]
        return holders[survives(values)]

    def _multiplied_out(self, tokens: Tensor, owners: np.ndarray, latents: np.ndarray) -> np.ndarray:
        """One latent for each entry of `owners`, which is sorted. This kernel copies no rows."""
        starts = np.searchsorted(owners, np.arange(len(tokens)))
        rows, offsets, bags = map(torch.from_numpy, (latents, starts, owners))
        kernel = torch.ops.aten._embedding_bag_per_sample_weights_backward
        return (kernel(tokens, self._weight, rows, offsets, bags, 0) + self._bias[rows]).float().numpy()


def _at_or_above(latents: Tensor, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and column of each bfloat16 that reaches its row's positive floor."""
    bits, least = (each.bfloat16().view(torch.int16).numpy() for each in (latents, torch.from_numpy(floor)))
    # A row at a time stays in the cache, and many rows need no look at all.
    rows = np.flatnonzero(np.isfinite(floor))
    columns = [(bits[row] >= least[row]).nonzero()[0] for row in rows.tolist()]
    return rows.repeat([len(each) for each in columns]), np.concatenate([*columns, rows[:0]])
