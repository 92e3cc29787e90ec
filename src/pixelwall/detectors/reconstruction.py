"""The reconstruction baseline: how badly an SAE trained on clean images rebuilds the tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pixelwall.detectors.count import CountConfig
from pixelwall.detectors.part import Scorer
from pixelwall.sae.topk import TopKSae


class ReconstructionScorer(Scorer):
    type_name = "reconstruction"
    config_type = CountConfig
    config: CountConfig
    usual: Tensor
    """Each layer's mean error on clean images, so that layers weigh alike."""

    def __init__(self, config: CountConfig) -> None:
        super().__init__()
        self.config = config
        self.saes = nn.ModuleList(
            TopKSae(shape.width, shape.latents, shape.k) for shape in config.saes.values()
        )
        self.register_buffer("usual", torch.ones(len(config.saes)))

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.config.saes)

    def errors(self, activations: Mapping[str, Tensor]) -> Tensor:
        """Mean squared errors [..., layers]."""
        pairs = zip(self.saes, (activations[layer].float() for layer in self.layers), strict=True)
        return torch.stack([(sae(tokens) - tokens).square().mean((-2, -1)) for sae, tokens in pairs], -1)

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        return (self.errors(activations) / self.usual).mean(-1)
