"""A fitted EigenShield: the outlier directions, their scores, and the projection that follows from them."""

from typing import Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Part
from pixelwall.spectral.rbns import causal
from pixelwall.spectral.spectrum import Spectrum, centred

Samples = Literal["patches", "tokens"]
Basis = Literal["own", "fitted"]


class EigenShieldConfig(Settings):
    samples: Samples
    """What the rows of an image's matrix are: pixel patches, or the tokens that leave a VLM's projector."""
    outliers: PositiveInt
    width: PositiveInt
    gamma: float = Field(default=0.75, ge=0, le=1)
    """The share of the outliers that count as causal. The default is the paper's."""
    basis: Basis = "own"
    """`own` keeps an image's eigenvectors above the threshold; `fitted` keeps the causal directions."""


class EigenShield(Part):
    type_name = "eigenshield"
    config_type = EigenShieldConfig
    config: EigenShieldConfig

    directions: Tensor
    levels: Tensor
    """The j-th eigenvalue of a clean image over its Marchenko-Pastur edge: the median, for each outlier."""
    nonconformity: Tensor

    def __init__(self, config: EigenShieldConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("directions", torch.zeros(config.outliers, config.width))
        self.register_buffer("levels", torch.ones(config.outliers))
        self.register_buffer("nonconformity", torch.ones(config.outliers))

    def with_settings(self, **changes: object) -> Self:
        """With another `gamma` or `basis`, neither of which needs a new fit."""
        changed = type(self)(EigenShieldConfig.model_validate(dict(self.config) | changes))
        changed.load_state_dict(self.state_dict())
        return changed.to(self.levels.device)

    @property
    def causal(self) -> Tensor:
        return causal(self.nonconformity, self.config.gamma)

    @property
    def threshold(self) -> float:
        """tau: the least level of a causal direction."""
        return float(self.levels[self.causal].min())

    def forward(self, samples: Tensor) -> Tensor:
        """Each matrix of [batch, samples, width] within its causal subspace, about its own mean."""
        if self.config.basis == "own":
            return Spectrum.of(samples).projected(self.threshold)
        rows, kept = centred(samples.float()), self.directions[self.causal].to(samples.device)
        return (samples - rows + rows @ kept.T @ kept).to(samples.dtype)
