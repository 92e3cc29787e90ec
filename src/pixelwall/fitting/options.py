"""What the fitting methods have in common: their options, and SAEs trained on cached activations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pixelwall.fitting.evidence import sample_views
from pixelwall.models.adapter import Activations
from pixelwall.sae.topk import TopKSae
from pixelwall.sae.trainer import SaeConfig, SaeTrainer, shuffled_batches

_POOL_BYTES = 1 << 29
"""The most that one layer's sample of tokens may take."""
_BATCH_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    sae: SaeConfig = field(default_factory=SaeConfig)
    saes: Mapping[str, TopKSae] = field(default_factory=dict)
    """Trained SAEs by layer. A layer without one gets one trained on the clean images."""
    features: int | None = None
    """K, the number of SAE features kept a layer. By default the method's own."""
    device: torch.device | str = "cpu"
    seed: int = 0


def token_pool(images: Sequence[Activations], layer: str, most: int, seed: int, share: float = 1) -> Tensor:
    """[views, tokens, width]: up to `most` tokens of each view, fewer if memory is short."""
    views, example = sum(len(image[layer]) for image in images), images[0][layer]
    affordable = int(share * _POOL_BYTES) // (views * example[0, 0].nbytes)
    count = max(1, min(most, affordable, example.shape[1]))
    return sample_views(images, layer, count, torch.Generator().manual_seed(seed))


def train_sae(tokens: Tensor, options: FitOptions) -> TopKSae:
    """An SAE of tokens [..., width]."""
    trainer = SaeTrainer(tokens.shape[-1], options.sae, options.device)
    for batch in shuffled_batches(tokens.flatten(0, -2), _BATCH_TOKENS, options.sae.steps, options.seed):
        trainer.step(batch)
    return trainer.result()


def saes_for(clean: Sequence[Activations], layers: Sequence[str], options: FitOptions) -> dict[str, TopKSae]:
    return {
        layer: options.saes[layer].to(options.device)
        if layer in options.saes
        else train_sae(token_pool(clean, layer, _BATCH_TOKENS, options.seed), options)
        for layer in layers
    }
