"""Layers that multiply in 8-bit integers, at twice bfloat16's rate, on CPUs with VNNI instructions.

Scales are fixed beforehand, so a picture's result never depends on the others in its batch.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEADROOM = 3.0
"""Over a channel's range on `range_pictures`. Clipping it costs far more accuracy than a coarser step."""
_onednn = torch.ops.onednn


def available(device: torch.device) -> bool:
    """Without VNNI the products' 16-bit sums can saturate."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()


def range_pictures(side: int) -> Tensor:
    """Pictures from white noise to smooth blobs, on which to see how large a network's activations get."""
    generator = torch.Generator().manual_seed(0)

    def layer(cells: int, mode: str) -> Tensor:
        colour, grey = (torch.randn(1, channels, cells, cells, generator=generator) for channels in (3, 1))
        return functional.interpolate(colour.lerp(grey, 0.7), side, mode=mode)

    def picture(slope: float, mode: str) -> Tensor:
        sizes = [side >> halvings for halvings in range(side.bit_length() - 1)]
        field = torch.stack([layer(cells, mode) * cells**-slope for cells in sizes]).sum(0)
        return (0.5 + 0.3 * field / field.std()).clamp(0, 1)

    return torch.cat([picture(index / 12, ("bicubic", "nearest")[index % 2]) for index in range(12)])


class Grid(NamedTuple):
    """A value is held as the byte `value / step + zero`. Each has one entry, or one a channel."""

    step: Tensor
    zero: Tensor

    @classmethod
    def around(cls, low: Tensor, high: Tensor) -> Self:
        step = (_HEADROOM * (high - low) / 255).clamp_min(1e-6)
        return cls(step, 128 - (low + high) / 2 / step)

    @classmethod
    def above(cls, low: Tensor, high: Tensor, headroom: float = 1.0) -> Self:
        """For what a ReLU or GELU gives. All channels share the widest one's step, so most have room."""
        step = (headroom * (high.max() - low.min()) / 255).clamp_min(1e-6)
        return cls(step, (-low.min() / step).ceil())

    def bytes_of(self, values: Tensor) -> Tensor:
        return torch.addcdiv(self.zero + 0.5, values.float(), self.step).clamp_(0, 255).to(torch.uint8)


class Weights(NamedTuple):
    """Signed bytes, with a scale for each output channel."""

    levels: Tensor
    scales: Tensor

    @property
    def zeros(self) -> Tensor:
        return torch.zeros(len(self.scales), dtype=torch.long)


def _rounded(weight: Tensor, keep_sums: bool = False) -> Weights:
    scales = weight.flatten(1).abs().amax(1).clamp_min(1e-12) / 126
    levels = weight.flatten(1) / scales[:, None]
    if keep_sums:  # Each weight takes on the rounding error of those before it.
        levels = functional.pad(levels, (1, 0)).cumsum(1).round().diff(dim=1)
    return Weights(levels.round_().to(torch.int8).view(weight.shape).contiguous(), scales)


def _output(into: Grid | torch.dtype) -> tuple[float, int, torch.dtype | None]:
    return (float(into.step), int(into.zero), None) if isinstance(into, Grid) else (1.0, 0, into)


class Product:
    """Bytes less `zero`, times whole weights. Gives floats of the type `into`, or bytes after a GELU.

    The inputs must be unsigned: on signed ones the kernel is a thousand times slower.
    """

    def __init__(self, weights: Weights, zero: int, bias: Tensor | None, into: Grid | torch.dtype) -> None:
        packed = _onednn.qlinear_prepack(weights.levels, [256, weights.levels.shape[1]])
        ending: tuple[object, ...] = ("gelu", [], "none") if isinstance(into, Grid) else ("none", [], "")
        self._arguments = (1.0, zero, packed, weights.scales, weights.zeros, bias, *_output(into), *ending)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _onednn.qlinear_pointwise(inputs, *self._arguments)


class Linear(Product):
    """A layer of floats as a `Product` that takes bytes on `grid`."""

    def __init__(self, weight: Tensor, bias: Tensor, grid: Grid, into: Grid | torch.dtype) -> None:
        weight = weight.float() * grid.step
        # The kernel takes off a whole zero point, so that only what is left of it meets unrounded weights.
        zero = 128 if grid.zero.ndim else int(grid.zero)
        super().__init__(_rounded(weight), zero, bias.float() - (weight * (grid.zero - zero)).sum(1), into)


class Convolution:
    """As `Linear`, with one step for all channels, and a ReLU in place of the GELU."""

    def __init__(self, layer: nn.Conv2d, grid: Grid, into: Grid | torch.dtype) -> None:
        # On raw pixels, an error in a kernel's sum would let brightness swamp the faint detail that it reads.
        weights = _rounded(layer.weight.detach().float(), keep_sums=layer.in_channels == 3)
        shape = (list(layer.stride), list(layer.padding), [1, 1], 1)
        source = (float(grid.step), int(grid.zero))
        packed = _onednn.qconv_prepack(*weights, *source, *shape, None)
        bias = None if layer.bias is None else layer.bias.detach().float()
        ending: tuple[object, ...] = (*_output(into), "relu" if isinstance(into, Grid) else "none", [], None)
        self._arguments = (*source, packed, weights.scales, weights.zeros, bias, *shape, *ending)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _onednn.qconv2d_pointwise(inputs, *self._arguments)
