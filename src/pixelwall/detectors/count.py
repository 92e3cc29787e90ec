"""SAEgis as published: how many attack-relevant latents survive top-k, averaged over tokens and layers."""

from collections.abc import Mapping

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Scorer
from pixelwall.sae.topk import encode


class SaeShape(Settings):
    width: PositiveInt
    latents: PositiveInt
    k: PositiveInt


class CountConfig(Settings):
    saes: dict[str, SaeShape] = Field(min_length=1)
    """The SAE on each layer read."""


class LayerCount(nn.Module):
    """An SAE without its decoder, and which of its latents count."""

    b_dec: Tensor
    selected: Tensor

    def __init__(self, shape: SaeShape) -> None:
        super().__init__()
        self.k = shape.k
        self.encoder = nn.Linear(shape.width, shape.latents)
        self.register_buffer("b_dec", torch.zeros(shape.width))
        self.register_buffer("selected", torch.zeros(shape.latents, dtype=torch.bool))

    def forward(self, tokens: Tensor) -> Tensor:
        values, indices = encode(tokens - self.b_dec, self.encoder.weight, self.encoder.bias, self.k)
        # The zero term carries a NaN through the count: it must not read as clean.
        return ((values > 0) & self.selected[indices]).sum(-1) + 0 * values.float().sum(-1)

    def excess(self, tokens: Tensor) -> Tensor:
        """How far each selected latent is above the weakest that top-k keeps: [..., selected]."""
        centred, weight, bias = tokens - self.b_dec, self.encoder.weight, self.encoder.bias
        weakest = encode(centred.detach(), weight, bias, self.k).values.amin(-1, keepdim=True)
        return centred @ weight[self.selected].float().T + bias[self.selected] - weakest


class CountScorer(Scorer):
    type_name = "count"
    config_type = CountConfig
    config: CountConfig

    def __init__(self, config: CountConfig) -> None:
        super().__init__()
        self.config = config
        self.per_layer = nn.ModuleList(LayerCount(shape) for shape in config.saes.values())

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.config.saes)

    def forward(self, activations: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each layer's token scores [..., tokens, 1], shaped like the K-row scorer's."""
        pairs = zip(self.layers, self.per_layer, strict=True)
        return {name: count(activations[name])[..., None] for name, count in pairs}

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        """The mean over tokens (Eq. 3) and layers (Eq. 5)."""
        return torch.stack([tokens.mean((-2, -1)) for tokens in self(activations).values()]).mean(0)
