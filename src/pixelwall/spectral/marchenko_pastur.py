"""Where the eigenvalues of a sample covariance lie: the bulk that noise leaves, and the outliers of a signal.

`ratio` is c = features / samples, and `noise` is the variance s2 of each entry's noise.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ZERO = 1e-11
"""An eigenvalue this far below the largest is rounding error."""


class Bulk(NamedTuple):
    noise: float
    ratio: float
    """Of the features that vary at all: a grey picture's three channels count as one."""

    @property
    def edge(self) -> float:
        """Noise alone leaves no eigenvalue above this, as the matrix grows."""
        return self.noise * (1 + math.sqrt(self.ratio)) ** 2

    def outlier(self, spike: float) -> float:
        """The eigenvalue of a direction with this much more variance. A weak one stays at the edge."""
        b = 1 + spike / self.noise
        return self.noise * (b + self.ratio * b / (b - 1)) if b > 1 + math.sqrt(self.ratio) else self.edge

    def spikes(self, outliers: Tensor) -> Tensor:
        """The inverse of `outlier`: sample eigenvalues overstate their signal."""
        middle = (outliers - self.noise * (1 + self.ratio)) / 2
        return middle + (middle**2 - self.ratio * self.noise**2).clamp_min(0).sqrt()


def estimate_bulk(eigenvalues: Tensor, samples: int, features: int) -> Bulk:
    """Matches the median of the non-zero eigenvalues to the law's, which a few outliers hardly move.

    `samples` is the degrees of freedom: one fewer than the rows if their mean was taken off.
    """
    alive = eigenvalues[eigenvalues > _ZERO * eigenvalues.max()]
    if not len(alive):
        return Bulk(0.0, features / samples)
    if len(alive) < samples:
        features = len(alive)
    # With more features than samples the two swap roles, and the non-zero eigenvalues grow by their ratio.
    fewer, more = sorted((samples, features))
    expected = _median(fewer / more) * more / samples
    return Bulk(float(torch.quantile(alive, 0.5)) / expected, features / samples)


@lru_cache(maxsize=4096)
def _median(ratio: float) -> float:
    """Of the law with unit noise and a ratio of at most one. In this angle its density has no poles."""
    angles = (np.arange(2000) + 0.5) * np.pi / 2000
    values = 1 + ratio - 2 * math.sqrt(ratio) * np.cos(angles)
    density = np.sin(angles) ** 2 / values
    return float(np.interp(0.5, (density.cumsum() - density / 2) / density.sum(), values))
