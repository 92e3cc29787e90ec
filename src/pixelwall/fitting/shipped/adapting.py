"""A backbone whose adapter is being trained."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from pixelwall.detectors.adapter import Adapter, AdapterConfig
from pixelwall.models.backbone import Backbone
from pixelwall.models.runtime import fast_dtype

_FAINTEST = 0.15
"""The spread, in standardised pixels, below which detail is magnified no further."""
_GAIN = 0.2
"""A patch's embedding is small, so it must change more slowly than the blocks."""


class AdaptedBackbone:
    """Runs a backbone with an adapter's changes, so that gradients reach the adapter."""

    def __init__(self, backbone: Backbone, rank: int, pixels: Tensor) -> None:
        """`pixels` are typical windows, on the device to train on."""
        device, weights = pixels.device, backbone.adaptable()
        shapes = {name: weight.flatten(1).shape for name, weight in weights.items()}
        # Whatever the patch embedding drops is lost to every block, so all of it may change.
        config = {"shapes": shapes, "rank": rank, "ranks": {"patches": backbone.width}}
        self.adapter = Adapter(AdapterConfig.model_validate(config)).to(device)
        paths = {weight: path for path, weight in backbone.named_parameters()}
        self._paths = {name: paths[weight] for name, weight in weights.items()}
        # An adapter's changes are added in float32, here as at load.
        self._originals = {name: weight.to(device, copy=True) for name, weight in weights.items()}
        self._dtype = fast_dtype(device)
        self._backbone = backbone.place(device, self._dtype)
        whitening = _Whitening((pixels - backbone.mean) / backbone.std, weights["patches"].shape[-1])
        parametrize.register_parametrization(self.adapter.down, "0", whitening)
        if device.type == "cpu":  # There, fused attention's backward pass is the slower one.
            backbone.model.set_attn_implementation("eager")
        else:
            for block in backbone.model.encoder.layer:
                block.compile()

    def __call__(self, pixels: Tensor) -> dict[str, Tensor]:
        weights = {
            self._paths[name]: (self._originals[name] + change.view_as(self._originals[name])).to(self._dtype)
            for name, change in self.adapter().items()
        }
        return torch.func.functional_call(self._backbone, weights, pixels)

    def finished(self) -> Adapter:
        parametrize.remove_parametrizations(self.adapter.down, "0")
        return self.adapter


class _Whitening(nn.Module):
    """Makes filters on patches learn as fast from faint detail as from brightness, which would swamp it."""

    matrix: Tensor

    def __init__(self, pixels: Tensor, side: int) -> None:
        super().__init__()
        patches = functional.unfold(pixels, side, stride=side).mT.flatten(0, 1)
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        self.register_buffer("matrix", _GAIN * axes * (variances + _FAINTEST**2).rsqrt() @ axes.T)

    def forward(self, filters: Tensor) -> Tensor:
        return filters @ self.matrix
