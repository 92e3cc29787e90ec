"""Activations kept on disk, so that every method can read them again without the model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, overload

import safetensors.torch
import torch
from PIL.Image import Image
from torch import Tensor

from pixelwall.models.adapter import Activations, Adapter
from pixelwall.store.folder import atomic_file


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a method is fitted on: one item an image, in lists or in an `ActivationCache`."""

    clean: Sequence[Activations]
    attacked: Sequence[Activations]


class ActivationCache(Sequence[Activations]):
    """A folder with one file an image. Items are mapped into memory when asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = sorted(folder.glob("*.safetensors"))

    @torch.no_grad()
    def extend(
        self, adapter: Adapter, pictures: Iterable[Image], layers: Sequence[str], max_views: int | None = None
    ) -> Self:
        for picture in pictures:
            found = adapter.activations([picture], layers, max_views=max_views, seed=len(self))[0]
            file = self.folder / f"{len(self):08}.safetensors"
            with atomic_file(file) as staged:
                safetensors.torch.save_file(
                    {name: tokens.cpu().contiguous().clone() for name, tokens in found.items()}, staged
                )
            self._files.append(file)
        return self

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Activations: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Activations | Self:
        if isinstance(index, int):
            return safetensors.torch.load_file(self._files[index])
        part = type(self)(self.folder)
        part._files = self._files[index]
        return part


def views_of(images: Sequence[Activations], layer: str) -> Iterator[Tensor]:
    """Every view's tokens [tokens, width] at one layer."""
    for image in images:
        yield from image[layer]


def sample_views(
    images: Sequence[Activations], layer: str, tokens: int, generator: torch.Generator
) -> Tensor:
    """[views, tokens, width]: the same number of tokens from every view, repeated only if it has too few."""
    picks = (
        view[torch.randperm(max(len(view), tokens), generator=generator)[:tokens] % len(view)]
        for view in views_of(images, layer)
    )
    return torch.stack(list(picks))
