"""A plain vision transformer as attention gating reads it: class tokens, and where they attend."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from pixelwall.core.errors import ModelError
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention_edits import Edit, EditedAttention
from pixelwall.models.families import Family, Inputs, Timm
from pixelwall.models.surrogates import Surrogate, TimmSurrogate, TransformersSurrogate


class Inspection(NamedTuple):
    """By block, in float32. In a model without a class token, the mean over tokens stands in for it."""

    summaries: dict[int, Tensor]
    """The class token after the block, [batch, width]."""
    attention: dict[int, Tensor]
    """Its attention on the patches, [batch, heads, rows, columns]."""
    tokens: int
    """The length of an attention row: patches, class token and registers."""


def class_layer(block: int) -> str:
    return f"vision.{block}.cls"


def is_plain_vit(family: Family) -> bool:
    return family.language_path is None


def middle_block(family: Family) -> int:
    """The paper's block 6 of 12, counted from zero."""
    return max(0, family.depth("vision") // 2 - 1)


def last_block(family: Family) -> int:
    return family.depth("vision") - 1


def network_of(adapter: Adapter) -> Surrogate:
    """The same model as a differentiable function of pixels in [0, 1], with no crop."""
    if not is_plain_vit(adapter.family):
        raise ModelError(f"attention gating is for plain vision transformers, and {adapter.name} is a VLM")
    if not isinstance(adapter.family, Timm):
        return TransformersSurrogate(adapter.model, adapter.image_processor, name=adapter.name)
    network = TimmSurrogate(adapter.model, name=adapter.name)
    network.size = tuple(adapter.preprocessing["crop_size"][side] for side in ("height", "width"))
    return network


def class_tokens(adapter: Adapter, inputs: Inputs, blocks: Sequence[int]) -> dict[int, Tensor]:
    """[batch, width] after each block. The model runs no further than the last of them."""
    points = [adapter.family.point(class_layer(block)) for block in blocks]
    found = adapter.read({"pixel_values": inputs["pixel_values"]}, points)
    return {block: found[class_layer(block)][:, 0].float() for block in blocks}  # type: ignore[call-overload]


def inspect(
    adapter: Adapter,
    inputs: Inputs,
    blocks: Sequence[int],
    gate: Edit | None = None,
    gated: Collection[int] = (),
) -> Inspection:
    """Reads `blocks` in one pass, with `gate` acting on the blocks in `gated`."""
    family, (height, width) = adapter.family, inputs["pixel_values"].shape[-2:]
    attention: dict[int, Tensor] = {}
    lengths = []

    def record(block: int, logits: Tensor, tokens: Tensor) -> Tensor:
        maps = gate(block, logits, tokens) if gate and block in gated else logits.softmax(-1)
        if block in blocks:
            patches = family.image_tokens(family.point(f"vision.{block}"), tokens, inputs)[0].shape[0]
            row = maps[:, :, 0] if patches < maps.shape[-1] else maps.mean(2)
            rows = round(math.sqrt(patches * height / width))
            attention[block] = row[..., -patches:].float().unflatten(-1, (rows, -1)).clone()
            lengths.append(maps.shape[-1])
        return maps

    with EditedAttention(family, {*blocks, *gated}, record):
        summaries = class_tokens(adapter, inputs, blocks)
    return Inspection(summaries, attention, lengths[0])
