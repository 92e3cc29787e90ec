"""Attention gates (Eq. 9-14): small networks, one a behaviour, that correct a frozen ViT's attention.

A gate adds to the attention logits, so rows still sum to one and an untrained gate changes nothing.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.errors import DetectorError
from pixelwall.core.settings import Settings
from pixelwall.detectors.diagnoser import Diagnoser, DiagnoserConfig
from pixelwall.detectors.part import Part
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention_edits import Edit, EditedAttention
from pixelwall.models.families import Inputs
from pixelwall.models.vit import class_tokens

_GAIN = 3
"""Lets a bias reach the several nats that it takes to silence a token."""


class GatesConfig(Settings):
    diagnoser: DiagnoserConfig
    blocks: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """The blocks gated, counted from zero."""
    heads: PositiveInt
    tokens: PositiveInt
    hidden: PositiveInt = 32
    reads_tokens: bool = True
    """Whether a second MLP reads the block's input tokens. The paper's gate sees only the attention map."""


class RoutedMlp(nn.Module):
    """Eq. 9's MLP after a layer norm, once for each behaviour, so that one batch may hold all of them."""

    def __init__(self, behaviours: int, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        # All start alike, so that one gate can be trained first and then told apart.
        self.first = nn.Parameter(
            (torch.randn(inputs, hidden) / (3 * inputs) ** 0.5).repeat(behaviours, 1, 1)
        )
        self.first_bias = nn.Parameter(torch.zeros(behaviours, 1, hidden))
        self.second = nn.Parameter(torch.zeros(behaviours, hidden, outputs))
        self.second_bias = nn.Parameter(torch.zeros(behaviours, 1, outputs))

    def forward(self, values: Tensor, routes: Tensor) -> Tensor:
        """Maps [batch, n, inputs], each row with the mixture of weights in `routes` [batch, behaviours]."""
        first, first_bias, second, second_bias = (
            torch.tensordot(routes, each.to(routes.dtype), 1)
            for each in (self.first, self.first_bias, self.second, self.second_bias)
        )
        hidden = torch.baddbmm(first_bias, functional.layer_norm(values, values.shape[-1:]), first)
        return torch.baddbmm(second_bias, functional.gelu(hidden), second)


class BlockGate(nn.Module):
    def __init__(self, config: GatesConfig) -> None:
        super().__init__()
        behaviours, width = len(config.diagnoser.behaviours), config.diagnoser.width
        self.on_rows = RoutedMlp(behaviours, config.tokens, config.hidden, config.tokens)
        self.on_tokens = (
            RoutedMlp(behaviours, width, config.hidden, 3 * config.heads) if config.reads_tokens else None
        )

    def forward(self, logits: Tensor, tokens: Tensor, routes: Tensor) -> Tensor:
        """Attention [batch, heads, tokens, tokens] from logits of that shape and the block's input."""
        routes = routes.to(logits.dtype)
        change = self.on_rows(logits.softmax(-1).flatten(1, 2), routes).view_as(logits)
        if self.on_tokens is None:
            return (logits + change).softmax(-1)
        # For each head and token: how sharply it looks, how much others look at it, and how much it does.
        sharpness, weight, own = self.on_tokens(tokens.to(logits.dtype), routes).mT.chunk(3, 1)
        change = change + _GAIN * weight[:, :, None]
        change = change.addcmul_(logits, sharpness.clamp(max=2).exp()[..., None])
        change.diagonal(dim1=-2, dim2=-1).add_(own, alpha=_GAIN)
        return change.softmax(-1)


class Gates(Part):
    """An in-process repair. It holds the diagnoser, which picks each image's gate."""

    type_name = "gates"
    config_type = GatesConfig
    config: GatesConfig

    def __init__(self, config: GatesConfig) -> None:
        super().__init__()
        self.config = config
        self.diagnoser = Diagnoser(config.diagnoser)
        self.per_block = nn.ModuleDict({str(block): BlockGate(config) for block in config.blocks})

    def routes(self, behaviours: Tensor) -> Tensor:
        return functional.one_hot(behaviours, len(self.config.diagnoser.behaviours)).float()

    def edit(self, routes: Tensor) -> Edit:
        """The gates for a batch whose rows take these routes [batch, behaviours]."""

        def gate(block: int, logits: Tensor, tokens: Tensor) -> Tensor:
            if logits.shape[-1] != self.config.tokens:
                raise DetectorError(
                    f"the gates were fitted on {self.config.tokens} tokens an image, not {logits.shape[-1]}"
                )
            return self.per_block[str(block)](logits, tokens, routes)

        return gate

    @torch.no_grad()
    def diagnose(self, adapter: Adapter, pixel_values: Tensor) -> Tensor:
        """The index of each image's behaviour, from the ungated model."""
        block = self.config.diagnoser.block
        return self.diagnoser(class_tokens(adapter, {"pixel_values": pixel_values}, [block])[block])

    @contextmanager
    def attached(self, adapter: Adapter, inputs: Inputs, rows: Collection[int]) -> Iterator[None]:
        """Gates these batch rows of the calling thread's run of the model on `inputs`."""
        chosen, pixel_values = sorted(set(rows)), inputs["pixel_values"]
        edit = self.edit(self.routes(self.diagnose(adapter, pixel_values[chosen])))
        only = None if len(chosen) == len(pixel_values) else chosen
        with EditedAttention(adapter.family, self.config.blocks, edit, only):
            yield
