"""What differs between model families: where the layers are, and which of their outputs are image tokens.

A *view* is one picture as the vision tower sees it: a whole image, or one tile of it.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pixelwall.core.errors import ModelError

Inputs = Mapping[str, Any]
"""The keyword arguments of one call of the model."""

Views = Tensor | Sequence[Tensor]
"""Each view's tokens [tokens, width]; one tensor when the views are of one length."""

Stage = Literal["vision", "projector", "language"]

_BLOCK_LISTS = ("layers", "layer", "blocks", "block")
_MLP_PATHS = ("mlp", "fc2", "output.dense", "channel_block.ffn", "layer.1.DenseReluDense")


class HookPoint(NamedTuple):
    name: str
    module: nn.Module
    stage: Stage
    summary: bool = False
    """Whether it gives the class token, or the patches' mean where there is none, in place of the patches."""


def _first_submodule(root: nn.Module, paths: Sequence[str]) -> nn.Module | None:
    modules = dict(root.named_modules())
    return next((modules[path] for path in paths if path in modules), None)


def _blocks(root: nn.Module) -> list[nn.Module]:
    """The first stack of blocks under `root`, which in an encoder-decoder is the encoder's."""
    for path, stack in root.named_modules():
        if isinstance(stack, nn.ModuleList | nn.Sequential) and path.rpartition(".")[2] in _BLOCK_LISTS:
            return [
                block for item in stack for block in (item if isinstance(item, nn.ModuleList) else [item])
            ]
    raise ModelError(f"cannot find the transformer blocks of {type(root).__name__}")


class Family:
    """A plain vision transformer: one view a batch row, and class or register tokens before the patches."""

    tower_paths: ClassVar[tuple[str, ...]] = ("vision_model",)
    projector_paths: ClassVar[tuple[str, ...]] = ()
    """From the tower to the language model, in order."""
    language_path: ClassVar[str | None] = None
    projector_needs_text: ClassVar[bool] = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.base = getattr(model, "base_model", model)
        self.tower: Any = _first_submodule(self.base, self.tower_paths) or self.base
        self._stages: list[tuple[Stage, nn.Module]] = [("vision", self.tower)]
        self.points = self._block_points("vision", self.tower)
        if self.projector_paths:
            parts = [self.base.get_submodule(path) for path in self.projector_paths]
            self.points["projector"] = HookPoint("projector", parts[-1], "projector")
            # First, because Qwen keeps its projector inside its tower.
            self._stages[:0] = [("projector", part) for part in parts]
        if self.language_path:
            language = self.base.get_submodule(self.language_path)
            self.points |= self._block_points("language", language)
            self._stages.append(("language", language))

    def point(self, layer: str) -> HookPoint:
        """The hook point with this friendly name or module path."""
        if layer in self.points:
            return self.points[layer]
        if not self.language_path and (block := layer.removesuffix(".cls")) in self.points:
            return self.points[block]._replace(name=layer, summary=True)
        module = _first_submodule(self.model, [layer]) or _first_submodule(self.base, [layer])
        for stage, root in self._stages:
            if layer and module is not None and module in set(root.modules()):
                return HookPoint(layer, module, stage)
        raise ModelError(
            f"{type(self.model).__name__} has no image layer {layer!r}. It has {self.describe_layers()}; "
            "the path of any module inside those parts works too"
        )

    def depth(self, stage: Stage) -> int:
        return sum(f"{stage}.{index}" in self.points for index in range(len(self.points)))

    def describe_layers(self) -> str:
        parts = [f"vision.0 to vision.{self.depth('vision') - 1}"]
        parts += ["projector"] * ("projector" in self.points)
        parts += [f"language.0 to language.{self.depth('language') - 1}"] * bool(self.language_path)
        return ", ".join(parts) + " (add .mlp to a block for its MLP's output)"

    def encode_images(self, inputs: Inputs) -> Any:
        """Runs the tower, and the projector if there is one, on what the image processor made."""
        return self.tower(inputs["pixel_values"])

    def rows(self, inputs: Inputs) -> list[int]:
        """The batch row of each view."""
        return list(range(len(inputs["pixel_values"])))

    def keep_views(self, inputs: Inputs, count: int, seed: int) -> Inputs:
        """One image's inputs, cut down to at most `count` views."""
        return inputs

    def view_pixels(self, inputs: Inputs) -> Tensor:
        """One image's normalised views [views, 3, height, width]."""
        return inputs["pixel_values"]

    def to_raster(self, point: HookPoint, tokens: Tensor, inputs: Inputs) -> Tensor | None:
        """One image's tokens [views, tokens, width] row by row; None if they have no place in the picture."""
        return tokens

    def mismatch(self, inputs: Inputs, preprocessing: Mapping[str, Any]) -> str | None:
        """What these inputs show to differ from the recorded preprocessing, by the name of its setting."""
        key = "crop_size" if preprocessing.get("do_center_crop") else "size"
        size, seen = preprocessing.get(key) or {}, tuple(inputs["pixel_values"].shape[-2:])
        if preprocessing.get("do_resize") and "height" in size and seen != (size["height"], size["width"]):
            return f"{key}={size}, but these images are {seen[0]} high and {seen[1]} wide"
        return None

    def image_tokens(self, point: HookPoint, output: Tensor, inputs: Inputs, copies: bool = False) -> Views:
        """The image tokens in a layer's output.

        With `copies`, the batch may have been repeated for beams or samples; one copy is returned.
        """
        if output.ndim == 4 and output.shape[0] == len(inputs["pixel_values"]) and point.stage == "vision":
            output = self._from_feature_map(point, output)
        if output.ndim != 3:
            raise self._not_tokens(point, output)
        output = self._first_copies(point, output, [1] * self._view_count(inputs), inputs, copies)
        if point.summary:
            has_class_token = len(self._patches(point, output, inputs)[0]) < output.shape[1]
            return output[:, :1] if has_class_token else output.mean(1, keepdim=True)
        return self._patches(point, output, inputs) if point.stage == "vision" else output

    def _view_count(self, inputs: Inputs) -> int:
        return len(inputs["pixel_values"])

    def _from_feature_map(self, point: HookPoint, output: Tensor) -> Tensor:
        if not isinstance(point.module, nn.Conv2d):
            raise self._not_tokens(point, output)
        return output.flatten(2).mT

    def _patch_size(self) -> tuple[int, int]:
        size = self.tower.config.patch_size
        return (size, size) if isinstance(size, int) else tuple(size)

    def _patches(self, point: HookPoint, output: Tensor, inputs: Inputs) -> Views:
        (height, width), patch = inputs["pixel_values"].shape[-2:], self._patch_size()
        patches = (height // patch[0]) * (width // patch[1])
        if output.shape[1] < patches:
            raise self._not_tokens(point, output)
        return output[:, -patches:]

    def _first_copies(
        self, point: HookPoint, output: Tensor, sizes: list[int], inputs: Inputs, copies: bool
    ) -> Tensor:
        """Undoes the repeating of each batch row. View `i` takes up `sizes[i]` of the output's first axis."""
        times, rest = divmod(len(output), sum(sizes))
        if rest or times == 0 or (times > 1 and not copies):
            raise self._not_tokens(point, output)
        if times == 1:
            return output
        by_row = groupby(zip(self.rows(inputs), sizes, strict=True), key=lambda pair: pair[0])
        spans = [sum(size for _, size in views) for _, views in by_row]
        return torch.cat([row[: len(row) // times] for row in output.split([span * times for span in spans])])

    def _not_tokens(self, point: HookPoint, output: Tensor) -> ModelError:
        return ModelError(
            f"the output of {point.name!r}, of shape {list(output.shape)}, is not one vector an image token. "
            f"Layers that are: {self.describe_layers()}"
        )

    @staticmethod
    def _block_points(stage: Stage, root: nn.Module) -> dict[str, HookPoint]:
        modules = {}
        for index, block in enumerate(_blocks(root)):
            modules[f"{stage}.{index}"] = block
            if (mlp := _first_submodule(block, _MLP_PATHS)) is not None:
                modules[f"{stage}.{index}.mlp"] = mlp
        return {name: HookPoint(name, module, stage) for name, module in modules.items()}


class Timm(Family):
    def _patch_size(self) -> tuple[int, int]:
        return self.tower.patch_embed.patch_size
