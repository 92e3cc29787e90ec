"""CIDER (Xu et al., 2024): denoising moves an attacked image away from the text that it was made for."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.models.adapter import Adapter
from pixelwall.models.diffusion import Denoiser
from pixelwall.models.editing import projector_of

TIMES = tuple(range(50, 351, 50))


class Cider:
    """It needs the prompt and the pixels, so it is a baseline for evaluations and no part of a detector."""

    def __init__(
        self, adapter: Adapter, denoiser: Denoiser, prompts: Sequence[str], times: Sequence[int] = TIMES
    ) -> None:
        projector_of(adapter.family)
        self.encode, self.denoiser, self.times = adapter.encoder("projector"), denoiser, times
        table = adapter.model.get_input_embeddings().weight
        tokens = adapter.processor.tokenizer(list(prompts), add_special_tokens=False).input_ids
        self.texts = torch.stack([table[ids].float().mean(0) for ids in tokens])

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """[batch]: the largest fall in cosine to a prompt over the noise levels, averaged over prompts."""
        after = torch.stack([self._cosines(self.denoiser(pixels, time)) for time in self.times])
        return (self._cosines(pixels) - after.amin(0)).mean(1)

    def _cosines(self, pixels: Tensor) -> Tensor:
        return functional.cosine_similarity(
            self.encode(pixels).float().mean(1, keepdim=True), self.texts, dim=-1
        )
