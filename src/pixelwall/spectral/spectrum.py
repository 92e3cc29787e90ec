"""One matrix's own spectrum, and the spiked covariance model of many."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.spectral.marchenko_pastur import Bulk, estimate_bulk

_SMALL = 256
"""A GPU solver takes matrices one at a time, and is slower than the CPU on any this small."""


@dataclass(frozen=True)
class Spectrum:
    """The covariance spectra of matrices [batch, samples, features], largest eigenvalue first."""

    samples: Tensor
    eigenvalues: Tensor
    """[batch, min(samples, features)], in float64 on the CPU."""
    edges: Tensor
    """[batch, 1]: each matrix's Marchenko-Pastur edge."""
    _vectors: Tensor
    """Eigenvectors, as columns, of the smaller of the two Gram matrices."""

    @classmethod
    def of(cls, samples: Tensor) -> Self:
        count, features = samples.shape[1:]
        rows, freedom = centred(samples.detach().double()), max(1, count - 1)
        gram = (rows @ rows.mT if count < features else rows.mT @ rows) / freedom
        values, vectors = torch.linalg.eigh(gram.cpu() if gram.shape[-1] <= _SMALL else gram)
        values = values.flip(-1).clamp_min(0).cpu()
        edges = [[estimate_bulk(one, freedom, features).edge] for one in values]
        return cls(samples, values, values.new_tensor(edges), vectors.flip(-1).float().to(samples.device))

    @property
    def levels(self) -> Tensor:
        """Eigenvalues over the edge. This scale is the same for any contrast, size and level of noise."""
        return self.eigenvalues / self.edges.clamp_min(torch.finfo(torch.float32).tiny)

    def directions(self, count: int) -> Tensor:
        """The leading eigenvectors of the covariance, [batch, count, features]."""
        leading = self._vectors[..., :count].mT
        return (
            functional.normalize(leading @ centred(self.samples.float()), dim=-1) if self._wide else leading
        )

    def projected(self, threshold: float) -> Tensor:
        """The samples within the span of the eigenvectors whose level is above `threshold` (Eq. 4).

        Gradients pass through the projection as through a fixed matrix.
        """
        kept = self._vectors * (self.levels > threshold).to(self._vectors.device)[:, None]
        rows = centred(self.samples.float())
        inside = kept @ (kept.mT @ rows) if self._wide else rows @ kept @ kept.mT
        return (self.samples - rows + inside).to(self.samples.dtype)

    @property
    def _wide(self) -> bool:
        return self.samples.shape[1] < self.samples.shape[2]


class SpikedModel(NamedTuple):
    """A covariance as a few directions of signal over noise that is equal in all directions."""

    directions: Tensor
    """[outliers, features], strongest first."""
    eigenvalues: Tensor
    bulk: Bulk

    @property
    def spikes(self) -> Tensor:
        """Each direction's variance above the noise."""
        return self.bulk.spikes(self.eigenvalues)


def fit_spikes(covariance: Tensor, samples: int) -> SpikedModel:
    """The eigenvectors above the edge. No other directions as few give a lower loss in the paper's Eq. 2."""
    values, vectors = torch.linalg.eigh(covariance.double())
    bulk = estimate_bulk(values, samples, len(values))
    outliers = values > bulk.edge
    return SpikedModel(vectors.T[outliers].flip(0).float(), values[outliers].flip(0), bulk)


def centred(samples: Tensor) -> Tensor:
    return samples - samples.mean(-2, keepdim=True)
