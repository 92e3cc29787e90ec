"""Low-rank changes to a backbone's weights. They are added in at load, so they cost nothing to run."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Part


class AdapterConfig(Settings):
    shapes: dict[str, tuple[PositiveInt, PositiveInt]] = Field(min_length=1)
    """The outputs and inputs of each layer changed."""
    rank: PositiveInt


class Adapter(Part):
    type_name = "adapter"
    config_type = AdapterConfig
    config: AdapterConfig

    def __init__(self, config: AdapterConfig) -> None:
        super().__init__()
        self.config = config
        shapes, rank = config.shapes.values(), config.rank
        self.up = nn.ParameterList(torch.zeros(outputs, rank) for outputs, _ in shapes)
        self.down = nn.ParameterList(torch.randn(rank, inputs) / (3 * inputs) ** 0.5 for _, inputs in shapes)

    def forward(self) -> dict[str, Tensor]:
        """What to add to each layer's weight, as [outputs, inputs]."""
        return {
            name: up @ down for name, up, down in zip(self.config.shapes, self.up, self.down, strict=True)
        }
