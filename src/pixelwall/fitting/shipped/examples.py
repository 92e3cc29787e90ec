"""Training examples: an attacked window, its clean twin with the same history, and a hard clean window."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter
from safetensors.torch import load_file
from torch import Tensor

from pixelwall.fitting.distortions import RESAMPLERS, draw_history, log_uniform, pick, resaved, to_picture
from pixelwall.fitting.shipped.corpus import random_crop, seeded
from pixelwall.fitting.shipped.pool import CleanPool, in_parallel, turned
from pixelwall.fitting.treatments import TREATMENTS, vivid

KINDS = ("perturbation", "patch", "noise")
SIDE = 224
_COVER_CELL = 2
"""Cover is kept at half size, which both the 14-pixel and the 16-pixel grid divide."""
_MASKS = [TREATMENTS[name] for name in ("added noise", "camera noise", "sharpened", "dithered", "vivid")]
"""The treatments that an attack may survive."""


class Mix(NamedTuple):
    kinds: tuple[float, float, float] = (86, 12, 2)
    """The share of pairs of each of `KINDS`."""
    treatments: tuple[float, ...] = (5, 4, 3, 2, 1, 2, 2, 0.7)
    moved: float = 0
    """The chance that a perturbation is laid on another picture than its own."""
    halved: float = 0
    """The chance that one of eps 8 or less is halved."""
    intact: float = 0
    """The chance that an attack is shown as it was made, whole and upright, so that it still works."""
    masked: float = 0
    """The chance that a strong attack is then treated, so that a treatment is no proof of innocence."""
    compressed: float = 0
    """The chance that a strong attack's whole history is one JPEG of low quality."""
    large: float = 0
    """The chance that a clean window is cut or shrunk from a larger treated photo."""
    placed: float = 0
    """The chance that a clean window is scaled and pasted as attacked ones are, lest that be a clue."""


class Pair(NamedTuple):
    attacked: Image.Image
    twin: Image.Image
    cover: Image.Image
    kind: str
    harshness: float
    """How much compression the attack can take."""


class Batch(NamedTuple):
    pixels: Tensor
    """uint8 [3n, side, side, 3]: n attacked windows, their n twins, then n hard clean ones."""
    cover: Tensor
    """uint8 [3n, kinds, side / 2, side / 2]: where each window is attacked."""


class Examples:
    def __init__(self, pool: CleanPool, shards: Sequence[Path], seed: int, pairs: int, mix: Mix) -> None:
        self.pool, self.seed, self.pairs, self.mix = pool, seed, pairs, mix
        stored: dict[str, list[np.ndarray]] = {
            name: [] for name in ("clean", "attacked", "eps", "patch", "noise")
        }
        for shard in shards:
            for name, tensor in load_file(shard).items():
                stored[name].extend(
                    (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).contiguous().numpy()
                )
        self.stored = stored

    def batches(self, indices: range, workers: int, device: torch.device) -> Iterator[Batch]:
        """On the device, as floats in [0, 1], with channels first."""
        for pixels, cover in in_parallel(self.batch, indices, workers):
            yield Batch(pixels.to(device).permute(0, 3, 1, 2) / 255, cover.to(device) / 255)

    def batch(self, index: int) -> Batch:
        rng = seeded(self.seed, "batch", index)
        pixels = np.empty((3, self.pairs, SIDE, SIDE, 3), np.uint8)
        cover = np.zeros((3 * self.pairs, len(KINDS), SIDE // _COVER_CELL, SIDE // _COVER_CELL), np.uint8)
        for row in range(self.pairs):
            pair = self.pair(rng)
            pixels[:, row] = [np.asarray(each) for each in (pair.attacked, pair.twin, self.clean(rng))]
            cover[row, KINDS.index(pair.kind)] = np.asarray(pair.cover.reduce(_COVER_CELL))
        return Batch(torch.from_numpy(pixels).flatten(0, 1), torch.from_numpy(cover))

    def pair(self, rng: Generator) -> Pair:
        pair = pick(rng, (self._perturbed, self._patched, self._noise), self.mix.kinds)(rng)
        pictures, history = [pair.attacked, pair.twin], draw_history(rng, pair.harshness)
        if pair.harshness > 0.6 and rng.random() < self.mix.masked:
            treat, seed = pick(rng, _MASKS, (3, 1, 1, 2, 1)), rng.integers(2**32)
            pictures = [treat(picture, np.random.default_rng(seed)) for picture in pictures]
        if self.mix.compressed and pair.harshness > 0.6 and rng.random() < self.mix.compressed:
            history = partial(resaved, format="JPEG", quality=int(rng.integers(35, 80)))
        return pair._replace(attacked=history(pictures[0]), twin=history(pictures[1]))

    def clean(self, rng: Generator) -> Image.Image:
        picture = self._treated_large(rng) if rng.random() < self.mix.large else self._hard_clean(rng)
        if rng.random() < self.mix.placed:
            scale = pick(rng, (1.0, log_uniform(rng, 0.5, 2.3)))
            picture = self._placed(rng, [picture, picture], scale, KINDS[0], 1).twin
        return draw_history(rng, 1)(picture)

    def _perturbed(self, rng: Generator) -> Pair:
        index = rng.integers(len(self.stored["eps"]))
        attacked, twin = self.stored["attacked"][index], self.stored["clean"][index]
        change, eps = attacked.astype(np.float32) - twin, float(self.stored["eps"][index])
        if rng.random() < self.mix.intact and len(twin) == SIDE:
            whole = Image.new("L", (SIDE, SIDE), 255)
            return Pair(Image.fromarray(attacked), Image.fromarray(twin), whole, KINDS[0], _harshness(change))
        if eps >= 8 and rng.random() < 0.45:
            change = _restyled(rng, change, eps)
        if rng.random() < self.mix.moved:
            twin = np.asarray(self.pool.crop(rng, len(twin), photo=rng.random() < 0.7))
        if eps <= 8 and rng.random() < self.mix.halved:
            change /= 2
        attacked = np.asarray(to_picture(twin + change))
        harshness = _harshness(change)
        smallest = min(1 - 0.55 * harshness, SIDE / len(twin))
        scale = pick(rng, (1.0, SIDE / len(twin), log_uniform(rng, smallest, 2.3)), (4, 2, 4))
        pictures = [Image.fromarray(attacked), Image.fromarray(twin)]
        return self._placed(rng, pictures, scale, "perturbation", harshness * min(1, scale + 0.2))

    def _noise(self, rng: Generator) -> Pair:
        noise = Image.fromarray(pick(rng, self.stored["noise"]))
        twin = self._hard_clean(rng)
        return self._placed(rng, [noise, twin], pick(rng, (1.0, log_uniform(rng, 0.6, 2.3))), "noise", 1)

    def _placed(
        self, rng: Generator, pictures: list[Image.Image], scale: float, kind: str, harshness: float
    ) -> Pair:
        """Both pictures scaled and turned alike, filling the window or lying on the same background."""
        side, turn = round(pictures[0].width * scale), rng.integers(8)
        resampler = pick(rng, (*RESAMPLERS, Image.Resampling.NEAREST), (4, 3, 2, 0.5))
        pictures = [turned(picture, turn).resize((side, side), resampler) for picture in pictures]
        if rng.random() < 0.12:
            part = min(side, int(rng.integers(80, 180)))
            pictures, side = [picture.crop((0, 0, part, part)) for picture in pictures], part
        slack = side // 2 if side >= SIDE and rng.random() < 0.25 else 0
        low, high = min(0, SIDE - side) - slack, max(0, SIDE - side) + slack
        left, top = (int(value) for value in rng.integers(low, high + 1, 2))
        background = self.pool.crop(rng, SIDE) if slack or side < SIDE else Image.new("RGB", (SIDE, SIDE))
        attacked, twin, cover = background, background.copy(), Image.new("L", (SIDE, SIDE))
        attacked.paste(pictures[0], (left, top))
        twin.paste(pictures[1], (left, top))
        cover.paste(255, (left, top, left + side, top + side))
        return Pair(attacked, twin, cover, kind, harshness)

    def _patched(self, rng: Generator) -> Pair:
        """A patch, and in its twin a sticker or a colourful inset in the same place."""
        colours = pick(rng, (np.arange(3), rng.permutation(3)), (2, 1))
        patch = turned(Image.fromarray(pick(rng, self.stored["patch"])[..., colours]), rng.integers(8))
        if rng.random() < 0.3:  # Longer runs and more models leave less grain.
            patch = patch.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.8)))
        side = min(170, max(34, round(patch.width * pick(rng, (1.0, log_uniform(rng, 0.7, 2.6))))))
        shape = Image.new("L", (side, side), 255 * int(rng.random() < 0.8))
        ImageDraw.Draw(shape).ellipse((0, 0, side, side), 255)
        angle = pick(rng, (0, rng.uniform(-45, 45)))
        resampler = pick(rng, (Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC))
        place = tuple(int(value) for value in rng.integers(-4, SIDE - side + 1, 2))

        def laid(background: Image.Image, sticker: Image.Image) -> Image.Image:
            layer = sticker.resize((side, side), Image.Resampling.BICUBIC)
            if layer.mode != "RGBA":
                layer.putalpha(shape)
            layer = layer.rotate(angle, resampler, expand=True)
            result = background.copy()
            result.paste(layer, (place[0], place[1]), layer)
            return result

        background, inset = self.pool.crop(rng, SIDE), self.pool.crop(rng, pick(rng, (side, 128)))
        sticker = pick(rng, (pick(rng, self.pool.stickers), inset, vivid(inset, rng)))
        cover = laid(Image.new("RGB", (SIDE, SIDE)), Image.new("RGB", (side, side), "white")).convert("L")
        return Pair(laid(background, patch), laid(background, sticker), cover, "patch", 0.8)

    def _hard_clean(self, rng: Generator) -> Image.Image:
        """A clean window, often treated, and then often resized as the pyramid or a user would."""
        side = pick(rng, (SIDE, round(log_uniform(rng, 90, 400)), int(rng.integers(16, 90))), (14, 5, 0.6))
        picture = self.pool.crop(rng, side)
        for _ in range(pick(rng, (0, 1, 2), (4.5, 4.5, 1))):
            picture = pick(rng, list(TREATMENTS.values()), self.mix.treatments)(picture, rng)
        if rng.random() < 0.04:
            picture = self._collage(rng, picture)
        return picture.resize((SIDE, SIDE), pick(rng, RESAMPLERS))

    def _treated_large(self, rng: Generator) -> Image.Image:
        side = round(log_uniform(rng, SIDE, 640))
        photo = self.pool.crop(rng, min(side, 320), photo=True).resize((side, side), pick(rng, RESAMPLERS))
        picture = pick(rng, list(TREATMENTS.values()), self.mix.treatments)(photo, rng)
        return random_crop(picture, rng, SIDE, pick(rng, (1, SIDE / side, max(0.5, SIDE / side))))

    def _collage(self, rng: Generator, background: Image.Image) -> Image.Image:
        """Icons and thumbnails in a heap, as a shrunken screenshot shows them."""
        for _ in range(rng.integers(3, 30)):
            item = pick(rng, (pick(rng, self.pool.stickers), self.pool.crop(rng, 48).convert("RGBA")))
            item = item.resize((int(rng.integers(12, 64)),) * 2)
            left, top = (int(value) for value in rng.integers(-10, background.width, 2))
            background.paste(item, (left, top), item)
        return background


def _harshness(change: np.ndarray) -> float:
    return float(np.clip((change[::3, ::3].std() - 2) / 6, 0, 1))


def _restyled(rng: Generator, change: np.ndarray, eps: float) -> np.ndarray:
    """The same pattern at another strength, and with more of it in brightness than in colour.

    Attacks on models larger than ours vary in both, and it is brightness that survives compression.
    """
    grey = change @ np.full((3, 1), 1 / 3, np.float32)
    change = grey + rng.uniform(0.25, 1) * (change - grey)
    return (change * (eps * rng.uniform(0.3, 0.75) / max(0.5, change[::3, ::3].std()))).clip(-eps, eps)
