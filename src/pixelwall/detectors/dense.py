"""The dense baseline: is an image's mean token nearer the attacked prototype than the clean one?"""

from collections.abc import Mapping

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Scorer


class DenseConfig(Settings):
    widths: dict[str, PositiveInt] = Field(min_length=1)


class DenseScorer(Scorer):
    type_name = "dense"
    config_type = DenseConfig
    config: DenseConfig

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        self.config = config
        self.prototypes = nn.ParameterList(torch.zeros(2, width) for width in config.widths.values())
        """For each layer, the clean prototype and then the attacked one."""

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.config.widths)

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        cosines = [
            torch.cosine_similarity(activations[layer].float().mean(-2, keepdim=True), prototypes, dim=-1)
            for layer, prototypes in zip(self.layers, self.prototypes, strict=True)
        ]
        clean, attacked = torch.stack(cosines).mean(0).unbind(-1)
        return attacked - clean
