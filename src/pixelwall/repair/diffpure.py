"""DiffPure (Nie et al., 2022): drown the perturbation in noise, and let a diffusion model take both away."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from pixelwall.models.diffusion import Denoiser


@dataclass(frozen=True)
class DiffPure:
    denoiser: Denoiser
    time: int = 150
    """The paper's, of 1,000 steps."""
    calls: int = 10
    """The paper calls the network at every one of the `time` steps."""
    differentiable: ClassVar[bool] = False

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.denoiser(pixels, self.time, self.calls)
