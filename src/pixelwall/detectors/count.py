"""SAEgis as published: how many attack-relevant latents survive top-k, averaged over tokens and layers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Scorer
from pixelwall.sae.survivors import SurvivorCounter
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
        self.register_load_state_dict_post_hook(LayerCount._forget_counter)

    def forward(self, tokens: Tensor) -> Tensor:
        centred = tokens - self.b_dec
        if not (centred.numel() and SurvivorCounter.pays(self.encoder.weight, self.k)):
            return self._by_full_product(centred)
        flat = centred.detach().reshape(-1, centred.shape[-1])
        counts, settled = self._counter(flat)
        if not settled.all():
            counts[~settled] = self._by_full_product(flat[~settled])
        return counts.view(centred.shape[:-1])

    def excess(self, tokens: Tensor) -> Tensor:
        """How far each selected latent is above the weakest that top-k keeps: [..., selected]."""
        centred, weight, bias = tokens - self.b_dec, self.encoder.weight, self.encoder.bias
        weakest = encode(centred.detach(), weight, bias, self.k).values.amin(-1, keepdim=True)
        return centred @ weight[self.selected].float().T + bias[self.selected] - weakest

    def _by_full_product(self, centred: Tensor) -> Tensor:
        values, indices = encode(centred, self.encoder.weight, self.encoder.bias, self.k)
        # The zero term carries a NaN through the count: it must not read as clean.
        return ((values > 0) & self.selected[indices]).sum(-1) + 0 * values.float().sum(-1)

    @cached_property
    def _counter(self) -> SurvivorCounter:
        """Made from the weights on first use, and again once they are loaded, moved or copied."""
        return SurvivorCounter(self.encoder.weight, self.encoder.bias, self.selected, self.k)

    def _forget_counter(self, *_: object) -> None:
        vars(self).pop("_counter", None)

    def _apply(self, *args: Any, **options: Any) -> Self:
        self._forget_counter()
        return super()._apply(*args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_counter"}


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
