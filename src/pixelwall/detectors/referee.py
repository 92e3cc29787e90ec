"""The referee: a second opinion on doubtful windows, from the spectrum of their fine detail.

Token by token, faint noise looks like a faint attack. Over a whole window, their spectra differ.
"""

import math
from functools import cache

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.settings import Settings
from pixelwall.detectors.part import Part

_BLOCK = 8
_START = 3
"""Blocks start off a JPEG's grid, on which its rounding would hide all else."""
_FLOOR = 0.3
"""In grey levels, about what rounding to 8 bits leaves. Added before each logarithm."""
_FOCUS = 1.5
"""How sharply the pooling favours high votes, and plain blocks."""
SPECTRUM = 5 * 3 * _BLOCK * (_BLOCK + 1) // 2
"""Statistics x colours x frequencies."""
_MOST = 5.0
"""No standardised input or correction passes this, so a window unlike any in training is not overruled."""


def exhibits(pixels: Tensor, votes: Tensor, responses: Tensor) -> Tensor:
    """What the referee is shown [windows, kinds, features], pooled over where each kind's votes are high.

    That is the spectrum of pixels in [0, 1], and then the rows' responses [windows, tokens, rows].
    """
    focus = votes / _FOCUS
    pooled = focus.flatten(2).softmax(2) @ responses.float()
    return torch.cat([_spectrum(255 * pixels, focus), (pooled + 1e-6).sqrt()], 2)


def _spectrum(levels: Tensor, focus: Tensor) -> Tensor:
    """The mean and spread of each log frequency: over all blocks, the suspect ones, and the plain ones."""
    blocks = levels[..., _START:, _START:].unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK)
    suspect = functional.interpolate(focus, blocks.shape[2:4], mode="bilinear").flatten(2).softmax(2)
    blocks = blocks.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    logs = ((blocks @ _transform().to(blocks.device)).abs() + _FLOOR).log()
    detail = logs[..., 1 : _BLOCK**2].mean(2)[:, None]
    plain = (-_FOCUS * (detail - detail.mean(2, True)) / (detail.std(2, keepdim=True) + 0.01)).softmax(2)
    weights = torch.cat([torch.ones_like(plain) / plain.shape[2], plain, suspect], 1)
    means = weights @ logs
    spreads = ((weights @ logs.square() - means.square()).clamp_min(0) + 1e-4).sqrt()
    common = torch.stack([means[:, 0], means[:, 1], spreads[:, 0]], 1)[:, None]
    own = torch.stack([means[:, 2:], spreads[:, 2:]], 2)
    squares = torch.cat([common.expand(-1, own.shape[1], -1, -1), own], 2).unflatten(3, (3, _BLOCK, _BLOCK))
    rows, columns = torch.triu_indices(_BLOCK, _BLOCK, device=levels.device)
    return ((squares + squares.mT) / 2)[..., rows, columns].flatten(2)  # Across and down count alike.


@cache
@torch.inference_mode(False)
def _transform() -> Tensor:
    """From a block's pixels to the cosine transforms of its brightness and two colour differences."""
    index = torch.arange(_BLOCK)
    cosines = functional.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / _BLOCK))
    colours = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    return torch.kron(colours, torch.kron(cosines, cosines)).T


class RefereeConfig(Settings):
    kinds: tuple[str, ...] = Field(min_length=1)
    responses: PositiveInt
    """The number of rows, in all layers."""
    hidden: PositiveInt = 256


class Head(nn.Module):
    """One kind's correction [windows]. The responses are too many for more than a weighted sum."""

    centre: Tensor
    scale: Tensor

    def __init__(self, config: RefereeConfig) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(SPECTRUM + config.responses))
        self.register_buffer("scale", torch.ones(SPECTRUM + config.responses))
        self.spectrum = nn.Sequential(
            nn.Dropout(0.05), nn.Linear(SPECTRUM, config.hidden), nn.GELU(), nn.Linear(config.hidden, 1)
        )
        self.responses = nn.Sequential(nn.Dropout(0.5), nn.Linear(config.responses, 1))

    def forward(self, features: Tensor) -> Tensor:
        features = ((features - self.centre) / self.scale).clamp(-_MOST, _MOST)
        logits = self.spectrum(features[:, :SPECTRUM]) + self.responses(features[:, SPECTRUM:]) / 10
        return _MOST * torch.tanh(logits[:, 0] / _MOST)


class Referee(Part):
    type_name = "referee"
    config_type = RefereeConfig
    config: RefereeConfig

    def __init__(self, config: RefereeConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = nn.ModuleList(Head(config) for _ in config.kinds)

    def forward(self, features: Tensor) -> Tensor:
        """What to add [windows, kinds] to the votes."""
        return torch.stack([head(features[:, index]) for index, head in enumerate(self.heads)], 1)
