"""Attacked crops beside their clean twins, varied on the training device.

Attacks on large CLIP ensembles paint faint objects into a picture, which attacks on small encoders
barely do. So many pairs get a ghost: another picture's edges, as strong as the attack's own grain.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pixelwall.fitting.distortions import draw_history, log_uniform
from pixelwall.fitting.shipped.attack_mix import Shard

SIDE = 224
_RESAVED = 0.08
_ENLARGED = 0.15
_UNTOUCHED, _GRAIN, _BORROWED = 0.06, 0.08, 0.16
"""Shares with no perturbation, with coloured noise, and with another picture's, enlarged."""
_GHOSTED = 0.5


class Pairs:
    def __init__(self, shards: Iterable[Shard], device: torch.device, rng: Generator) -> None:
        self.clean, self.attacked = torch.cat(list(_stacks(shards, device, rng)), dim=1)
        self.rng, self.generator = rng, torch.Generator(device).manual_seed(int(rng.integers(2**32)))

    def batch(self, count: int, side: int) -> tuple[Tensor, Tensor]:
        """Attacked and clean pixels [count, 3, side, side], both on the 8-bit grid."""
        clean, carrier = self._crops(count, side)
        grain, style = self._grain(clean), self._uniform(count, 0, 1)
        borrowed = _zoomed(carrier.roll(1, 0), log_uniform(self.rng, 1, 2.2))
        carrier = borrowed.where(style < _UNTOUCHED + _GRAIN + _BORROWED, carrier)
        carrier = grain.where(style < _UNTOUCHED + _GRAIN, carrier * self._uniform(count, 0.85, 1.25))
        carrier = carrier * (style >= _UNTOUCHED)
        bound = carrier.abs().amax((1, 2, 3), keepdim=True)
        ghosted = (0.8 * carrier + _spread(carrier) * self._ghost(clean.roll(2, 0))).clamp(-bound, bound)
        attacked = clean + ghosted.where(self._uniform(count, 0, 1) < _GHOSTED, carrier)
        pair = torch.stack([attacked.clamp(0, 255), clean])
        some = round(_ENLARGED * count)
        if some:
            enlarged = _zoomed(pair[:, :some].flatten(0, 1), self.rng.uniform(1.2, 2.4))
            pair[:, :some] = enlarged.unflatten(0, (2, some))
        attacked, clean = pair.round().clamp(0, 255) / 255
        return attacked, clean

    def _crops(self, count: int, side: int) -> tuple[Tensor, Tensor]:
        """Clean crops and their perturbations, in grey levels."""
        rows = torch.randint(len(self.clean), (count,), generator=self.generator, device=self.clean.device)
        top, left = self.rng.integers(0, SIDE - side + 1, 2).tolist()
        stores = (self.clean, self.attacked)
        pair = torch.stack([store[..., top : top + side, left : left + side][rows] for store in stores])
        pair = pair.flip([axis for axis in (3, 4) if self.rng.random() < 0.5])
        clean, attacked = (pair.mT if self.rng.random() < 0.5 else pair).contiguous().float()
        return clean, attacked - clean

    def _grain(self, like: Tensor) -> Tensor:
        """Noise with a random spectrum, clipped as a budget would clip it."""
        count, noise = len(like), self._normal(like.shape)
        for cell in (2, 4, 8):
            coarse = self._normal((count, 3, like.shape[-1] // cell, like.shape[-1] // cell))
            weight = self._uniform(count, 0, 1.6 / cell**0.7)
            noise += weight * functional.interpolate(coarse, like.shape[-2:], mode="bicubic")
        bound = self._uniform(count, 0.3, 2.5)
        noise = (noise / _spread(noise)).clamp(-bound, bound)
        return noise / _spread(noise) * self._uniform(count, 1.5, 15)

    def _ghost(self, pictures: Tensor) -> Tensor:
        """Edges with a spread of about one, fading in and out across the crop."""
        count, size = len(pictures), pictures.shape[-2:]
        cells = max(1, round(size[0] / log_uniform(self.rng, 4, 24)))
        smooth = functional.interpolate(functional.adaptive_avg_pool2d(pictures, cells), size, mode="bicubic")
        edges = pictures - smooth
        edges = (edges / _spread(edges).clamp_min(2)).tanh() * 1.8
        fade = functional.interpolate(self._normal((count, 1, 3, 3)), size, mode="bicubic")
        return edges * (2 * fade + 0.5).sigmoid() * self._uniform(count, 0.5, 1.5)

    def _uniform(self, count: int, low: float, high: float) -> Tensor:
        return torch.empty(count, 1, 1, 1, device=self.clean.device).uniform_(
            low, high, generator=self.generator
        )

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.clean.device)


def _spread(values: Tensor) -> Tensor:
    return values.std((1, 2, 3), keepdim=True)


def _zoomed(values: Tensor, factor: float) -> Tensor:
    part = round(values.shape[-1] / factor)
    return functional.interpolate(values[..., :part, :part], values.shape[-2:], mode="bicubic")


def _stacks(shards: Iterable[Shard], device: torch.device, rng: Generator) -> Iterator[Tensor]:
    """Each shard as uint8 [2, n, 3, SIDE, SIDE]. A larger picture gives a crop, and itself shrunk."""
    for shard in shards:
        if "attacked" not in shard:
            continue
        stack = torch.stack([shard["clean"], shard["attacked"]])
        for row in np.flatnonzero(rng.random(stack.shape[1]) < _RESAVED):
            history = draw_history(rng, min(1.0, int(shard["eps"][row]) / 16))
            for levels in stack[:, row]:
                saved = history(Image.fromarray(levels.permute(1, 2, 0).numpy()))
                levels.copy_(torch.from_numpy(np.array(saved)).permute(2, 0, 1))
        stack = stack.to(device)
        yield stack[..., :SIDE, :SIDE].clone()
        if stack.shape[-1] > SIDE:
            shrunk = functional.interpolate(stack.flatten(0, 1).float(), SIDE, mode="bicubic", antialias=True)
            yield shrunk.round().clamp(0, 255).byte().unflatten(0, (2, -1))
