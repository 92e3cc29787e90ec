"""PIP (Zhang et al., 2024): a linear SVM on the attention paid to an image during an unrelated question."""

from collections.abc import Mapping

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Scorer


class PipConfig(Settings):
    probes: tuple[str, ...] = Field(min_length=1)
    """Layer names such as `probe:Is there a clock?`, each with its own SVM."""
    heads: PositiveInt
    """Attention heads in the whole language model."""
    bins: PositiveInt
    """Image tokens are pooled to this many, since their number may vary."""


class PipScorer(Scorer):
    """The largest margin: an image is flagged when any one SVM says so, as in PIP's default."""

    type_name = "pip"
    config_type = PipConfig
    config: PipConfig

    def __init__(self, config: PipConfig) -> None:
        super().__init__()
        self.config = config
        self.svms = nn.ModuleList(nn.Linear(config.heads * config.bins, 1) for _ in config.probes)

    @property
    def layers(self) -> tuple[str, ...]:
        return self.config.probes

    def features(self, attention: Tensor) -> Tensor:
        """[..., heads x bins] from [..., tokens, heads], keeping each head's total."""
        *leading, tokens, _ = attention.shape
        pooled = functional.adaptive_avg_pool1d(attention.float().mT.reshape(-1, tokens), self.config.bins)
        return pooled.reshape(*leading, -1) * (tokens / self.config.bins)

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(self.layers, self.svms, strict=True)
        return torch.cat([svm(self.features(activations[probe])) for probe, svm in pairs], -1).amax(-1)
