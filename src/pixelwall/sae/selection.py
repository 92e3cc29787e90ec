"""Finds the latents that attacks excite: Eq. 1 and 2 of SAEgis."""

import torch
from torch import Tensor

from pixelwall.core.errors import UsageError
from pixelwall.sae.topk import TopKSae


def feature_scores(sae: TopKSae, tokens: Tensor) -> Tensor:
    """Eq. 1, peak strength times log spatial extent: [images, latents] from [images, tokens, width]."""
    values, indices = (part.flatten(1) for part in sae.encode(tokens))
    values = values.float()
    empty = values.new_zeros(len(tokens), sae.latents)
    peak = empty.scatter_reduce(1, indices, values, "amax")
    extent = empty.scatter_add(1, indices, (values > 0).float())
    return peak * extent.log1p()


class FeatureSelector:
    """Accumulates Eq. 2 over batches of clean and attacked images."""

    def __init__(self, sae: TopKSae) -> None:
        self.sae = sae
        self._sums = torch.zeros(2, sae.latents, device=sae.b_dec.device)
        self._images = [0, 0]

    @torch.no_grad()
    def add(self, tokens: Tensor, *, attacked: bool) -> None:
        """Counts images [images, tokens, width]."""
        self._sums[int(attacked)] += feature_scores(self.sae, tokens).sum(0)
        self._images[attacked] += len(tokens)

    def attack_scores(self) -> Tensor:
        """Eq. 2: each latent's mean score on attacked images, less its mean on clean ones."""
        if not all(self._images):
            raise UsageError("selecting features needs both clean and attacked images")
        return self._sums[1] / self._images[1] - self._sums[0] / self._images[0]

    def top(self, count: int = 256) -> Tensor:
        """The indices of the most attack-relevant latents, best first."""
        if not 0 < count <= self.sae.latents:
            raise UsageError(f"cannot select {count} features from an SAE of {self.sae.latents} latents")
        return self.attack_scores().topk(count).indices
