"""The diagnoser (Eq. 6-8): which cluster of attacks a class token belongs to, and what that cluster does."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.cls import HeadConfig, TokenHead

BehaviourName = Literal["shifting", "attenuation", "clean-like"]


class Disruption(Settings):
    """How the class token's attention in the last block differs from that on the clean picture."""

    shift: float
    """The share of attention that went to other patches, beyond what a change of sharpness explains."""
    flattening: float
    """The rise in its entropy, in nats."""


class Behaviour(Settings):
    """One cluster."""

    name: BehaviourName
    typical: Disruption
    """The medians of its members."""
    share: float
    """Of the attacked images that it was found in."""


class DiagnoserConfig(HeadConfig):
    components: PositiveInt
    behaviours: tuple[Behaviour, ...] = Field(min_length=1)
    harmless: Disruption
    """What noise of an attack's size stays under. A cluster is named after what exceeds it."""


class Diagnoser(nn.Module):
    axes: Tensor
    centroids: Tensor

    def __init__(self, config: DiagnoserConfig) -> None:
        super().__init__()
        self.config = config
        self.head = TokenHead(config, len(config.behaviours))
        self.register_buffer("axes", torch.zeros(config.components, config.width))
        self.register_buffer("centroids", torch.zeros(len(config.behaviours), config.components))

    def forward(self, tokens: Tensor) -> Tensor:
        """The index of each class token's behaviour, as the MLP predicts it."""
        return self.head(tokens).argmax(-1)

    def nearest_cluster(self, tokens: Tensor) -> Tensor:
        """The label that the MLP is trained and judged on."""
        return torch.cdist(self.head.standardised(tokens) @ self.axes.T, self.centroids).argmin(-1)
