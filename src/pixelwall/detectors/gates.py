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


class GatesConfig(Settings):
    diagnoser: DiagnoserConfig
    blocks: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """The blocks gated, counted from zero."""
    heads: PositiveInt
    tokens: PositiveInt
    hidden: PositiveInt = 32
    """The width of the MLP on attention rows."""
    rank: NonNegativeInt = 16
    """Of each head's correction from the tokens. Zero leaves the paper's gate, which sees only the map."""


class RoutedLinear(nn.Module):
    """A linear layer for each behaviour, so that one batch may hold all of them."""

    def __init__(self, behaviours: int, inputs: int, outputs: int, *, zero: bool = False) -> None:
        super().__init__()
        # Every behaviour starts alike, so that one gate can be trained first and then told apart.
        weight = torch.zeros(inputs, outputs) if zero else torch.randn(inputs, outputs) / inputs**0.5
        self.weight = nn.Parameter(weight.repeat(behaviours, 1, 1))
        self.bias = nn.Parameter(torch.zeros(behaviours, 1, outputs))

    def forward(self, values: Tensor, routes: Tensor) -> Tensor:
        """Maps [batch, n, inputs], each row with the mixture of layers in `routes` [batch, behaviours]."""
        weight, bias = (
            torch.tensordot(routes, each.to(routes.dtype), 1) for each in (self.weight, self.bias)
        )
        return torch.baddbmm(bias, values, weight)


class BlockGate(nn.Module):
    def __init__(self, config: GatesConfig) -> None:
        super().__init__()
        self.heads, self.rank = config.heads, config.rank
        behaviours, width = len(config.diagnoser.behaviours), config.diagnoser.width
        self.row_in = RoutedLinear(behaviours, config.tokens, config.hidden)
        self.row_out = RoutedLinear(behaviours, config.hidden, config.tokens, zero=True)
        if config.rank:
            self.queries = RoutedLinear(behaviours, width, config.heads * config.rank, zero=True)
            self.keys = RoutedLinear(behaviours, width, config.heads * config.rank)
            self.token_in = RoutedLinear(behaviours, width, 2 * config.hidden)
            self.token_out = RoutedLinear(behaviours, 2 * config.hidden, 2 * config.heads, zero=True)

    def forward(self, logits: Tensor, tokens: Tensor, routes: Tensor) -> Tensor:
        routes = routes.to(logits.dtype)
        rows = functional.layer_norm(logits.softmax(-1), logits.shape[-1:]).flatten(1, 2)
        change = self.row_out(functional.gelu(self.row_in(rows, routes)), routes).view_as(logits)
        if not self.rank:
            return (logits + change).softmax(-1)
        tokens = functional.layer_norm(tokens, tokens.shape[-1:]).to(logits.dtype)
        queries, keys = (
            layer(tokens, routes).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.queries, self.keys)
        )
        sharpness, trust = self.token_out(functional.gelu(self.token_in(tokens, routes)), routes).mT.chunk(
            2, 1
        )
        change = change + (queries * self.rank**-0.5) @ keys.mT + 3 * trust[:, :, None]
        return change.addcmul(logits, 1 + sharpness[..., None]).softmax(-1)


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
