"""An SAE's encoder in 8-bit integers, which says how far off each of its results may be."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.models.int8 import Product, Weights

_ROWS = 256
_EXTRA = 16
"""Columns added to make room for the bias, which leaves the width as the kernels like it."""


class Rough(NamedTuple):
    latents: Tensor
    """[tokens, latents] in bfloat16, each times its token's `gain`."""
    gain: np.ndarray
    """[tokens]"""
    length: np.ndarray
    """[tokens]: the norm of each token as it was multiplied."""


class Int8Encoder:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        generator = torch.Generator().manual_seed(0)
        self._signs = torch.randn(weight.shape[1] + _EXTRA, generator=generator).sign()
        # Each token has a scale of its own, so the bias goes through the product, against a constant.
        longest = weight.norm(dim=1).max().float().clamp_min(1e-30)
        self._constant = (2 * bias.abs().max() / longest).clamp_min(1e-30)
        parts = zip(weight.split(_ROWS), (bias.float() / self._constant).split(_ROWS), strict=True)
        levels, self._steps, lengths = map(torch.cat, zip(*(self._levels(*p) for p in parts), strict=True))
        self._lengths = lengths * self._steps
        self._product = Product(Weights(levels, self._steps), 128, None, torch.bfloat16)

    def __call__(self, centred: Tensor) -> Rough:
        levels, steps, lengths = self._levels(centred, self._constant)
        latents = self._product(levels.view(torch.uint8) ^ 128)
        return Rough(latents, steps.reciprocal().numpy(), lengths.numpy())

    def noise(self, length: np.ndarray, value: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        """The standard deviation of the error in rough values of these latents, or else of the coarsest.

        It has three parts, each spread evenly over a step: the row's rounding, the token's and the result's.
        """
        rows = self._steps.numpy(), self._lengths.numpy()
        step, row = (each.max() if latents is None else each[latents] for each in rows)
        return np.sqrt(((length * step) ** 2 + row**2 + (value / 128) ** 2) / 12)

    def _levels(self, vectors: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each vector as whole steps, with its step and its length in steps.

        A randomised Hartley transform comes first. It keeps dot products and spreads an outlier over every
        channel, so that one step suits them all and their rounding errors are independent.
        """
        padded = functional.pad(vectors, (0, _EXTRA)).float()
        padded[:, -1] = last
        spectrum = torch.fft.fft(padded.mul_(self._signs), norm="ortho")
        turned = spectrum.real - spectrum.imag
        steps = (turned.abs().amax(1) / 127).clamp_min(1e-30)
        lengths = turned.div_(steps[:, None]).norm(dim=1)
        return turned.round_().to(torch.int8), steps, lengths
