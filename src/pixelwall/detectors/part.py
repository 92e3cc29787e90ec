"""What every saved part of a detector has in common."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

from pixelwall.core.settings import Settings


class Part(nn.Module):
    """A module that can be rebuilt from `type(self)(config)` and its `state_dict`."""

    type_name: ClassVar[str]
    """Its name in a saved detector."""
    config_type: ClassVar[type[Settings]]
    config: Settings


class Scorer(Part):
    """A part that reads a model's activations on image tokens. Higher scores are more suspect."""

    @property
    def layers(self) -> tuple[str, ...]:
        raise NotImplementedError

    def score(self, activations: Mapping[str, Tensor]) -> Tensor:
        """Scores [...] of views, from each layer's activations [..., tokens, width]."""
        raise NotImplementedError
