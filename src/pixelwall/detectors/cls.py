"""The attention-gating paper's detector (Eq. 4-5): a small MLP on one block's class token."""

from collections.abc import Mapping

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Scorer
from pixelwall.models.vit import class_layer


class HeadConfig(Settings):
    block: NonNegativeInt
    """Whose class token is read, counted from zero."""
    width: PositiveInt
    hidden: PositiveInt = 128


class TokenHead(nn.Module):
    """Logits [..., classes] of class tokens [..., width]."""

    mean: Tensor
    spread: Tensor

    def __init__(self, config: HeadConfig, classes: int) -> None:
        super().__init__()
        # A few channels of a ViT's residual stream are hundreds of times larger than the rest.
        self.register_buffer("mean", torch.zeros(config.width))
        self.register_buffer("spread", torch.ones(config.width))
        self.mlp = nn.Sequential(
            nn.Linear(config.width, config.hidden), nn.GELU(), nn.Linear(config.hidden, classes)
        )

    def standardised(self, tokens: Tensor) -> Tensor:
        return (tokens.float() - self.mean) / self.spread

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.standardised(tokens))


class ClsScorer(Scorer):
    type_name = "cls"
    config_type = HeadConfig
    config: HeadConfig

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.head = TokenHead(config, 2)

    @property
    def layers(self) -> tuple[str, ...]:
        return (class_layer(self.config.block),)

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        return self.log_odds(activations[self.layers[0]][..., 0, :])

    def log_odds(self, class_tokens: Tensor) -> Tensor:
        """Of an attack, from [..., width]."""
        clean, attacked = self.head(class_tokens).unbind(-1)
        return attacked - clean
