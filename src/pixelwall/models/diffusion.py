"""An unconditional diffusion model from diffusers, as a denoiser of pictures of any size."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.core.errors import ModelError, UsageError
from pixelwall.models.runtime import fast_dtype

DEFAULT_MODEL = "google/ddpm-cifar10-32"


class Denoiser:
    """Pixels are [batch, 3, height, width] in [0, 1]. They are cut into tiles of the model's own size."""

    def __init__(self, name: str = DEFAULT_MODEL, device: torch.device | str = "cpu") -> None:
        try:
            from diffusers import DDPMScheduler, UNet2DModel
        except ImportError as error:
            raise UsageError(
                f"DiffPure and CIDER need `pip install 'pixelwall[diffusers]'` ({error})"
            ) from error
        self.device = torch.device(device)
        try:
            self.unet: Any = UNet2DModel.from_pretrained(name, use_safetensors=True)
            self._scheduler: Any = DDPMScheduler.from_pretrained(name, variance_type="fixed_small")
        except (OSError, ValueError) as error:
            raise ModelError(
                f"cannot load the diffusion model {name}: {str(error).splitlines()[0]}"
            ) from error
        torch.nn.Module.to(self.unet, self.device, fast_dtype(self.device)).eval().requires_grad_(False)
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._tile: int = self.unet.config.sample_size
        self._tiles_at_once = max(1, (2**16 if self.device.type == "cpu" else 2**20) // self._tile**2)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, time: int, calls: int = 1) -> Tensor:
        """Adds the noise of step `time`, and samples back in `calls` even strides.

        One call gives the one-shot estimate of the clean picture, and `time` calls the full ancestral chain.
        """
        scheduler = type(self._scheduler).from_config(self._scheduler.config)
        if not 1 <= calls <= time <= len(scheduler):
            raise UsageError(f"expected 1 <= calls <= time <= {len(scheduler)}; got {calls} and {time}")
        scheduler.set_timesteps(timesteps=[time * left // calls - 1 for left in range(calls, 0, -1)])
        (height, width), tile = pixels.shape[-2:], self._tile
        sample = functional.pad(2 * pixels - 1, (0, -width % tile, 0, -height % tile), mode="replicate")
        noise = torch.randn(sample.shape, generator=self._generator, device=self.device)
        sample = scheduler.add_noise(sample, noise, scheduler.timesteps[:1])
        for index, step in enumerate(scheduler.timesteps):
            # The grid moves at each call, so that no seam stays in one place.
            shift = (calls - 1 - index) * (3 * tile // 8) % tile
            predicted = self._noise_in(sample.roll((shift, shift), (2, 3)), int(step))
            result = scheduler.step(predicted.roll((-shift, -shift), (2, 3)), step, sample, self._generator)
            sample = result.prev_sample
        return ((result.pred_original_sample[..., :height, :width] + 1) / 2).clamp(0, 1)

    def _noise_in(self, sample: Tensor, step: int) -> Tensor:
        grid = (
            sample.unfold(2, self._tile, self._tile)
            .unfold(3, self._tile, self._tile)
            .permute(0, 2, 3, 1, 4, 5)
        )
        tiles = grid.flatten(0, 2).to(self.unet.dtype)
        noise = torch.cat([self.unet(some, step).sample[:, :3] for some in tiles.split(self._tiles_at_once)])
        return noise.float().reshape(grid.shape).permute(0, 3, 1, 4, 2, 5).reshape(sample.shape)
