"""The K-row scorer: K rows of an SAE encoder a layer, each with a threshold and a weight.

It never computes the other latents or a top-k. With a step and unit weights it is SAEgis's count
read before top-k; with a ramp and signed weights, trained on paired images, it is the refined detector.
"""

from collections.abc import Mapping
from typing import Literal, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Scorer


class RowsConfig(Settings):
    widths: dict[str, PositiveInt] = Field(min_length=1)
    """The activation width of each layer read."""
    rows: PositiveInt = 256
    """K, as in the paper."""
    response: Literal["step", "ramp"] = "ramp"
    """What a row adds above its threshold: its weight, or its weight times the excess."""
    normalise: bool = False
    """Standardise each token first, so that a few huge tokens cannot decide the mean."""
    kinds: tuple[str, ...] = ("perturbation",)
    """One score a token for each; the rows are shared."""


class LayerRows(nn.Module):
    def __init__(self, width: int, config: RowsConfig) -> None:
        super().__init__()
        self.config = config
        self.rows = nn.Linear(width, config.rows)
        """A row's bias is minus its threshold."""
        self.weights = nn.Linear(config.rows, len(config.kinds))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.weights(self.outputs(tokens))

    def outputs(self, tokens: Tensor) -> Tensor:
        """Each row's response [..., rows]."""
        tokens = tokens.to(self.rows.weight.dtype)
        if self.config.normalise:
            tokens = functional.layer_norm(tokens, tokens.shape[-1:])
        excess = self.rows(tokens)
        # The zero term carries a NaN through the step: it must not read as clean.
        step = self.config.response == "step"
        return excess.sign().relu() + 0 * excess if step else excess.relu()


class RowScorer(Scorer):
    type_name = "rows"
    config_type = RowsConfig
    config: RowsConfig

    def __init__(self, config: RowsConfig) -> None:
        super().__init__()
        self.config = config
        self.per_layer = nn.ModuleList(LayerRows(width, config) for width in config.widths.values())

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.config.widths)

    def forward(self, activations: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each layer's token scores [..., tokens, kinds]. Layers may differ in their number of tokens."""
        return {name: rows(activations[name]) for name, rows in zip(self.layers, self.per_layer, strict=True)}

    def responses(self, activations: Mapping[str, Tensor]) -> Tensor:
        """The outputs [..., tokens, rows] of all layers' rows. The layers must have the same tokens."""
        layers = zip(self.layers, cast(list[LayerRows], self.per_layer), strict=True)
        return torch.cat([rows.outputs(activations[name]) for name, rows in layers], -1)

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        """The mean over tokens (Eq. 3) and layers (Eq. 5), for the highest-scoring kind."""
        return torch.stack([tokens.mean(-2) for tokens in self(activations).values()]).mean(0).amax(-1)
