"""Changing what a model is given: its pixel values, or the tokens that leave its projector."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from pixelwall.core.errors import ModelError
from pixelwall.models.families import Family, Inputs
from pixelwall.models.preprocessing import mean_and_std
from pixelwall.models.vlm_families import Qwen2Vl


def projector_of(family: Family) -> nn.Module:
    if "projector" not in family.points:
        raise ModelError(f"{type(family.model).__name__} is not a VLM: it has no projector")
    return family.points["projector"].module


@contextmanager
def edited_tokens(
    family: Family, edit: Callable[[Tensor], Tensor], chosen: Sequence[bool] | None = None
) -> Iterator[None]:
    """Passes this thread's projected image tokens [views, tokens, width] through `edit`.

    `chosen` has one entry for each view of the call. By default all are edited.
    """
    thread = threading.get_ident()
    sizes: list[int] = []

    def note_sizes(tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread and isinstance(family, Qwen2Vl):
            grid = kwargs["grid_thw"] if "grid_thw" in kwargs else args[1]
            sizes[:] = (grid.prod(-1) // tower.spatial_merge_size**2).tolist()

    def replace(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return output
        if chosen is None and not sizes:
            return edit(output)
        views = [view[None] for view in (output.split(sizes) if sizes else output)]
        # Beams and samples repeat each batch row in place.
        picks = torch.tensor(chosen or [True]).repeat_interleave(len(views) // len(chosen or [True]))
        edited = [edit(view) if pick else view for view, pick in zip(views, picks, strict=True)]
        return torch.cat(edited, dim=1)[0] if sizes else torch.cat(edited)

    with (
        projector_of(family).register_forward_hook(replace, prepend=True),
        family.tower.register_forward_pre_hook(note_sizes, with_kwargs=True),
    ):
        yield


def with_edited_views(
    family: Family,
    preprocessing: Mapping[str, Any],
    inputs: Inputs,
    rows: Collection[int],
    edit: Callable[[Image], Image],
) -> Inputs:
    """The inputs with each view in these batch rows passed through `edit`. The caller's tensor is kept."""
    values = inputs["pixel_values"].detach().clone(memory_format=torch.contiguous_format)
    mean, std = mean_and_std(preprocessing)
    for row, view in zip(family.rows(inputs), _views(family, values, inputs), strict=True):
        if row in rows:
            shown = view[0].reshape(3, view.shape[2:5].numel(), -1).float().cpu() * std + mean
            edited = pil_to_tensor(edit(to_pil_image((shown * 255).round().clamp(0, 255).byte())))
            view.copy_(((edited / 255 - mean) / std).view(view.shape[1:]))
    return {**inputs, "pixel_values": values}


def _views(family: Family, values: Tensor, inputs: Inputs) -> list[Tensor]:
    """Each view as a window onto `values`: [copies, 3, three axes of height, three axes of width]."""
    if isinstance(family, Qwen2Vl):  # It keeps each patch once for each frame of a two-frame clip.
        patch, merge = family.tower.config.patch_size, family.tower.spatial_merge_size
        grids = inputs["image_grid_thw"]
        return [
            one.view(height // merge, width // merge, merge, merge, 3, -1, patch, patch).permute(
                5, 4, 0, 2, 6, 1, 3, 7
            )
            for one, (_, height, width) in zip(
                values.split(grids.prod(-1).tolist()), grids.tolist(), strict=True
            )
        ]
    views = [view for view in values.flatten(0, 1) if view.any()] if values.ndim == 5 else list(values)
    return [view[None, :, None, None, :, None, None, :] for view in views]
