"""The activation stage: each layer of each image is read from the model once, for every fit and test."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pixelwall.evaluation.cache import identity
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Images
from pixelwall.models.adapter import Activations, Adapter

_FILE = "tokens.safetensors"


@dataclass(frozen=True)
class Reader:
    lab: Lab
    model: str
    preprocessing: Mapping[str, Any]

    @property
    def adapter(self) -> Adapter:
        return self.lab.adapter(self.model, self.preprocessing)

    @property
    def key(self) -> Any:
        return identity([self.model, dict(self.preprocessing)])

    def batches(self, images: Images, layers: Sequence[str]) -> Iterator[Activations]:
        """Tokens [images, views, tokens, width] by layer, mapped from disk."""
        cache = self.lab.cache
        for batch in self.lab.track(
            list(images.batches(max(1, self.lab.batch_size // 4))), "Reading activations"
        ):
            keys = {layer: [self.key, layer, batch.digests] for layer in layers}
            if missing := [layer for layer in layers if not cache.place("activations", keys[layer]).exists()]:
                with torch.no_grad():
                    found = self.adapter.activations(list(batch.pictures()), missing)
                for layer in missing:
                    tokens = torch.stack([each[layer] for each in found])
                    cache.folder("activations", keys[layer], partial(_save, tokens))
            files = {layer: cache.place("activations", key) / _FILE for layer, key in keys.items()}
            yield {layer: safetensors.torch.load_file(file)["tokens"] for layer, file in files.items()}

    def each(self, images: Images, layers: Sequence[str]) -> list[Activations]:
        """One item an image."""
        return [
            dict(zip(batch, tokens, strict=True))
            for batch in self.batches(images, layers)
            for tokens in zip(*batch.values(), strict=True)
        ]


def _save(tokens: torch.Tensor, folder: Path) -> None:
    safetensors.torch.save_file({"tokens": tokens.cpu().contiguous()}, folder / _FILE)
