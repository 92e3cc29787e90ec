"""The small ViT under a window detector, built only as deep as the last layer read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pixelwall.core.errors import ModelError

_BLOCK = re.compile(r"vision\.(\d+)")
FINAL = "final"
"""The layer that is the whole model's output, with its class token."""


class Backbone(nn.Module):
    """Maps float32 pixels [batch, 3, side, side] in [0, 1] to patch tokens [batch, tokens, width].

    Layers are named `vision.N`, the output of block N, or `FINAL`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        revision: str | None,
        layers: Sequence[str],
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.blocks = {layer: None if layer == FINAL else _block_index(layer) for layer in layers}
        depth = None if FINAL in layers else max(map(_block_index, layers)) + 1
        self.model: Any = _load(name, revision, depth)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.width: int = self.model.config.hidden_size
        self.eval().requires_grad_(False)

    def place(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        """Moves it, keeping the normalisation in float32 so that no grey level is lost."""
        self.model.to(dtype)
        return self.to(device)

    def adaptable(self) -> dict[str, nn.Parameter]:
        """The weights that an adapter may change, under names that do not depend on transformers' own."""
        weights = {"patches": self.model.embeddings.patch_embeddings.projection.weight}
        for index, block in enumerate(self.model.encoder.layer):
            weights |= {
                f"vision.{index}.mlp.in": block.mlp.fc1.weight,
                f"vision.{index}.mlp.out": block.mlp.fc2.weight,
            }
        return weights

    @torch.no_grad()
    def adapt(self, changes: Mapping[str, Tensor]) -> None:
        weights = self.adaptable()
        for name, change in changes.items():
            if name not in weights or weights[name].flatten(1).shape != change.shape:
                raise ModelError(f"the detector changes a weight {name!r} that its model does not have")
            weights[name].add_(change.view_as(weights[name]))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        hidden = self.model.embeddings(((pixels - self.mean) / self.std).to(self.model.dtype))
        outputs = []
        for block in self.model.encoder.layer:
            hidden = block(hidden)
            outputs.append(hidden[:, 1:])
        return {
            layer: self.model.layernorm(hidden) if index is None else outputs[index]
            for layer, index in self.blocks.items()
        }


def _block_index(layer: str) -> int:
    if not (match := _BLOCK.fullmatch(layer)):
        raise ModelError(f"a window detector reads block outputs such as 'vision.0', not {layer!r}")
    return int(match[1])


def _load(name: str, revision: str | None, depth: int | None) -> Any:
    from transformers import Dinov2Model

    try:
        with _quiet_transformers():
            model, report = Dinov2Model.from_pretrained(
                name,
                revision=revision,
                dtype=torch.float32,
                output_loading_info=True,
                **({"num_hidden_layers": depth} if depth else {}),
            )
    except OSError as error:
        raise ModelError(
            f"cannot load the model {name}: connect to huggingface.co once, or copy a cache that holds it "
            "from another machine and set HF_HOME to that folder"
        ) from error
    if report["missing_keys"]:
        raise ModelError(f"{name} is not a DINOv2 model with {depth or 1} or more blocks")
    return model


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides the progress bar, and the warning about the blocks that are left out on purpose."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
