"""The vision-language families: their prompts, tiles and variable token counts."""

import math
import random
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.core.errors import ModelError
from pixelwall.models.families import Family, HookPoint, Inputs, Views


class Vlm(Family):
    """A model whose prompt holds one placeholder for each projected image token. As it stands, LLaVA."""

    tower_paths = ("vision_tower",)
    projector_paths: ClassVar[tuple[str, ...]] = ("multi_modal_projector",)
    language_path = "language_model"

    def prompt(self, processor: Any, text: str) -> str:
        """The prompt for one image and this text."""
        if not processor.chat_template:
            return f"{processor.image_token}\n{text}"
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        return processor.apply_chat_template([message], add_generation_prompt=True)

    def fit_processor(self, processor: Any) -> None:
        """Brings the number of placeholders in line with an image processor whose settings were changed."""

    def encode_images(self, inputs: Inputs) -> Any:
        return self.model.get_image_features(**inputs)

    def placeholders(self, inputs: Inputs) -> Tensor | None:
        """Where the image tokens are in the prompts [batch, length], if the call has prompts."""
        token = self.model.config.image_token_id
        if inputs.get("input_ids") is not None:
            return inputs["input_ids"] == token
        if (embeddings := inputs.get("inputs_embeds")) is not None:
            return (embeddings == self.model.get_input_embeddings().weight[token]).all(-1)
        return None

    def rows(self, inputs: Inputs) -> list[int]:
        shares = torch.tensor(self._shares(inputs))
        placeholders = self.placeholders(inputs)
        if placeholders is None or not placeholders.any():
            return list(range(len(shares)))
        row_of_token = placeholders.nonzero()[:, 0].cpu()
        return row_of_token[(shares.cumsum(0) - shares) * len(row_of_token) // shares.sum()].tolist()

    def image_tokens(self, point: HookPoint, output: Tensor, inputs: Inputs, copies: bool = False) -> Views:
        if point.stage != "language":
            return self._encoder_tokens(point, output, inputs, copies)
        placeholders = self.placeholders(inputs)
        if placeholders is None:
            raise ModelError(f"reading {point.name!r} needs the prompt: pass input_ids")
        batch, length = placeholders.shape
        if output.ndim == 2 and len(output) % (batch * length) == 0:  # OPT flattens its MLP's input.
            output = output.unflatten(0, (-1, length))
        if output.ndim != 3 or len(output) % batch or output.shape[1] > length:
            raise self._not_tokens(point, output)
        # A cached prefix is not run again, so the output lines up with the prompt's end.
        tokens = output[:: len(output) // batch][placeholders[:, -output.shape[1] :].to(output.device)]
        shares = self._shares(inputs)
        if len(tokens) != placeholders.sum() or len(tokens) % sum(shares) or not len(tokens):
            raise ModelError(f"reading {point.name!r} needs all of the prompt's image tokens in one pass")
        return _split(tokens, [share * len(tokens) // sum(shares) for share in shares])

    def _encoder_tokens(self, point: HookPoint, output: Tensor, inputs: Inputs, copies: bool) -> Views:
        return super().image_tokens(point, output, inputs, copies)

    def _shares(self, inputs: Inputs) -> list[int]:
        """How the prompt's image tokens divide among the views."""
        return [1] * self._view_count(inputs)


def _split(tokens: Tensor, sizes: list[int]) -> Views:
    return tokens.unflatten(0, (len(sizes), -1)) if len(set(sizes)) == 1 else tokens.split(sizes)


class Idefics3(Vlm):
    """Idefics3 and SmolVLM: an image is its tiles, then a view of the whole. Blank views pad the batch."""

    tower_paths = ("vision_model",)
    projector_paths = ("connector",)
    language_path = "text_model"

    def fit_processor(self, processor: Any) -> None:
        config, side = self.model.config, processor.image_processor.max_image_size["longest_edge"]
        processor.image_seq_len = (side // config.vision_config.patch_size // config.scale_factor) ** 2

    def rows(self, inputs: Inputs) -> list[int]:
        return self._real(inputs).nonzero()[:, 0].tolist()

    def keep_views(self, inputs: Inputs, count: int, seed: int) -> Inputs:
        tiles = inputs["pixel_values"].shape[1] - 1
        kept = [*sorted(random.Random(seed).sample(range(tiles), min(tiles, count - 1))), tiles]
        return {name: value[:, kept] for name, value in inputs.items()}

    def view_pixels(self, inputs: Inputs) -> Tensor:
        return inputs["pixel_values"][0]

    def mismatch(self, inputs: Inputs, preprocessing: Mapping[str, Any]) -> str | None:
        side = preprocessing["max_image_size"]["longest_edge"]
        if (seen := max(inputs["pixel_values"].shape[-2:])) != side:
            return f"max_image_size={preprocessing['max_image_size']}, but these views are {seen} px"
        splitting = preprocessing["do_image_splitting"]
        expected = math.ceil(preprocessing["size"]["longest_edge"] / side) if splitting else 1
        if (found := self._tiling(inputs)) is None:
            return None
        rows, columns = found
        if (rows == 0) != (expected == 1):
            return f"do_image_splitting={splitting}, but these images were {'not ' * (rows == 0)}split"
        if rows and preprocessing["do_resize"] and (columns > expected or max(rows, columns) < expected):
            return f"size={preprocessing['size']}, but these images were resized to another"
        return None

    def _tiling(self, inputs: Inputs) -> tuple[int, int] | None:
        """The rows of tiles in all the prompts, and the tiles in the first such row; None if nothing tells.

        In a prompt a newline follows each row of tiles, and one fixed marker follows every other view.
        """
        if (ids := inputs.get("input_ids")) is None:
            pixels = inputs["pixel_values"]
            return (0, 0) if pixels.ndim == 5 and pixels.shape[1] == 1 else None
        image = ids == self.model.config.image_token_id
        followers = ids[:, 1:][image[:, :-1] & ~image[:, 1:]].tolist()
        row_ends = [place + 1 for place, token in enumerate(followers) if token != followers[-1]]
        return (len(row_ends), row_ends[0] if row_ends else 0) if followers else None

    def _real(self, inputs: Inputs) -> Tensor:
        pixels = inputs["pixel_values"]
        if pixels.ndim == 4:  # The tower was called directly.
            return pixels.new_ones(len(pixels), 1, dtype=torch.bool)
        low, high = pixels.flatten(2).amin(2), pixels.flatten(2).amax(2)
        return (low != 0) | (high != 0)

    def _view_count(self, inputs: Inputs) -> int:
        return int(self._real(inputs).sum())

    def _patches(self, point: HookPoint, output: Tensor, inputs: Inputs) -> Views:
        patches = super()._patches(point, output, inputs)
        mask = inputs.get("pixel_attention_mask")
        if mask is None or mask.amin() > 0:
            return patches
        shown = functional.max_pool2d(mask[self._real(inputs)].float(), self._patch_size()).flatten(1) > 0
        return patches if shown.all() else [view[keep] for view, keep in zip(patches, shown, strict=True)]


class Qwen2Vl(Vlm):
    """Qwen2-VL and Qwen2.5-VL: every image keeps its own grid, and all patches run as one sequence."""

    tower_paths = ("visual",)
    projector_paths = ("visual.merger",)

    def prompt(self, processor: Any, text: str) -> str:
        if processor.chat_template:
            return super().prompt(processor, text)
        return f"<|vision_start|>{processor.image_token}<|vision_end|>{text}"

    def view_pixels(self, inputs: Inputs) -> Tensor:
        patch, merge = self._patch_size()[0], self.tower.spatial_merge_size
        _, height, width = inputs["image_grid_thw"][0].tolist()
        patches = inputs["pixel_values"].view(
            height // merge, width // merge, merge, merge, 3, -1, patch, patch
        )
        return patches[..., 0, :, :].permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, height * patch, width * patch)

    def to_raster(self, point: HookPoint, tokens: Tensor, inputs: Inputs) -> Tensor | None:
        merge, grid = self.tower.spatial_merge_size, inputs["image_grid_thw"]
        height, width = (grid[0, 1:] // merge).tolist()
        cells = tokens[0].unflatten(0, (height * width, -1))
        if point.stage != "language" and hasattr(self.tower, "window_size"):  # Qwen2.5 runs window by window.
            from transformers.vision_utils import get_vision_window_index

            order, _ = get_vision_window_index(grid, merge, self.tower.window_size, self._patch_size()[0])
            cells = cells[order.argsort()]
        side = math.isqrt(cells.shape[1])
        return cells.view(height, width, side, side, -1).transpose(1, 2).flatten(0, 3)[None]

    def mismatch(self, inputs: Inputs, preprocessing: Mapping[str, Any]) -> str | None:
        low, high = (preprocessing["size"][key] for key in ("shortest_edge", "longest_edge"))
        patch = self._patch_size()[0]
        for _, height, width in inputs["image_grid_thw"].tolist():
            # Rounding a side up to whole tokens can overshoot the upper limit by one row or column.
            pixels, slack = (
                height * width * patch**2,
                (height + width) * patch**2 * self.tower.spatial_merge_size,
            )
            if preprocessing["do_resize"] and not low <= pixels <= high + slack:
                return f"min_pixels={low} and max_pixels={high}, but an image has {pixels} pixels"
        return None

    def _shares(self, inputs: Inputs) -> list[int]:
        return (inputs["image_grid_thw"].prod(-1) // self.tower.spatial_merge_size**2).tolist()

    def _encoder_tokens(self, point: HookPoint, output: Tensor, inputs: Inputs, copies: bool) -> Views:
        per_patch = point.stage == "vision" or point.module is self.tower.merger.ln_q
        sizes = [
            share * (self.tower.spatial_merge_size**2 if per_patch else 1) for share in self._shares(inputs)
        ]
        if output.ndim != 2:
            raise self._not_tokens(point, output)
        return _split(self._first_copies(point, output, sizes, inputs, copies), sizes)


class Blip2(Vlm):
    """BLIP-2, the design of MiniGPT-4: a Q-Former turns each image into a fixed number of query tokens."""

    tower_paths = ("vision_model",)
    projector_paths = ("qformer", "language_projection")

    def prompt(self, processor: Any, text: str) -> str:
        return text

    def placeholders(self, inputs: Inputs) -> Tensor | None:
        if (found := super().placeholders(inputs)) is not None:
            return found
        # With no prompt, `generate` starts from the queries and one opening token.
        queries = self.model.config.num_query_tokens
        return (torch.arange(queries + 1) < queries).expand(len(inputs["pixel_values"]), -1)

    def to_raster(self, point: HookPoint, tokens: Tensor, inputs: Inputs) -> Tensor | None:
        return tokens if point.stage == "vision" else None

    def _encoder_tokens(self, point: HookPoint, output: Tensor, inputs: Inputs, copies: bool) -> Views:
        if point.stage == "projector" and output.ndim == 3:
            output = output[:, : self.model.config.num_query_tokens]
        return super()._encoder_tokens(point, output, inputs, copies)


class InstructBlip(Blip2):
    """Its Q-Former reads the instruction too."""

    projector_needs_text = True

    def encode_images(self, inputs: Inputs) -> Any:
        return self.tower(inputs["pixel_values"])


class Florence2(Vlm):
    """Its tower is a pyramid of feature maps, and its language layers are those of the text encoder."""

    def prompt(self, processor: Any, text: str) -> str:
        return text

    def _from_feature_map(self, point: HookPoint, output: Tensor) -> Tensor:
        # Window attention and its parts put the channels last.
        channels_last = any(point.module in set(part.modules()) for part in self._window_attentions())
        return output.flatten(1, 2) if channels_last else output.flatten(2).mT

    def _window_attentions(self) -> list[Any]:
        return [block.spatial_block.window_attn for stage in self.tower.blocks for block in stage]

    def _patches(self, point: HookPoint, output: Tensor, inputs: Inputs) -> Views:
        return output
