"""Any timm or transformers vision encoder as a frozen, differentiable function of [0,1] pixels."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pixelwall.core.errors import ModelError, UsageError
from pixelwall.models.adapter import Adapter
from pixelwall.models.loading import load_model
from pixelwall.models.runtime import fast_dtype, pick_device

ModelKind = Literal["classifier", "encoder", "vlm"]

_OWN_LAYOUT = ("qwen2_vl", "qwen2_5_vl", "florence2")


class Features(NamedTuple):
    """An encoder's outputs, in float32."""

    pooled: Tensor
    """[B,D]: the model's own image embedding, or the token mean where it has none."""
    tokens: Tensor
    """[B,N,D]: the last layer's patch tokens or map cells, without class and register tokens."""
    summary: Tensor
    """[B,D]: the last layer's class token, or the token mean where it has none."""
    logits: Tensor | None = None


class Surrogate(nn.Module, ABC):
    """Maps pixels [B,3,H,W] of any size to `Features`, stretching the whole image to `size`."""

    mean: Tensor
    std: Tensor
    short_side: int | None
    """The model's own pipeline resizes the short side to this and crops the centre. None if it stretches."""
    has_head: bool
    preprocess: Callable[[Image.Image], Tensor]
    """The model's own pipeline, which is not differentiable."""

    def __init__(
        self, name: str, model: nn.Module, size: tuple[int, int], mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.name, self.size, self.model = name, size, model.eval().requires_grad_(False)
        weight = next(model.parameters())
        self.resample = "bicubic"
        self.register_buffer("mean", torch.tensor(mean, device=weight.device).float().view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, device=weight.device).float().view(1, -1, 1, 1))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def cast(self, dtype: torch.dtype) -> Self:
        """Run in `dtype`, with the attention that is fastest for gradients there."""
        self.model.to(dtype)
        # On a CPU, fused attention's backward pass in bfloat16 takes a third of a small ViT's whole step.
        if self.device.type == "cpu" and dtype == torch.bfloat16:
            for module in self.model.modules():
                if getattr(module, "fused_attn", False):
                    module.fused_attn = False  # type: ignore[assignment]
            if unfuse := getattr(self.model, "set_attn_implementation", None):
                unfuse("eager")
        return self

    def resize(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        if pixels.shape[2:] == size:
            return pixels
        return interpolate(pixels, size, mode=self.resample, antialias=True).clamp(0, 1)

    def normalise(self, pixels: Tensor) -> Tensor:
        return ((self.resize(pixels, self.size) - self.mean) / self.std).to(self.dtype)

    def forward(self, pixels: Tensor) -> Features:
        return self.encode(self.normalise(pixels))

    def logits(self, pixels: Tensor) -> Tensor:
        return self.classify(self.normalise(pixels))

    def classify(self, inputs: Tensor) -> Tensor:
        """Logits of normalised inputs."""
        logits = self.encode(inputs).logits
        if logits is None:
            raise ModelError(f"{self.name} has no classification head")
        return logits

    @abstractmethod
    def encode(self, inputs: Tensor) -> Features:
        """Features of normalised inputs."""


def _features(hidden: Tensor, prefix: int, pooled: Tensor | None, logits: Tensor | None) -> Features:
    """From a last layer that is [B,N,D] with `prefix` special tokens first, or a map [B,D,H,W]."""
    hidden = (hidden.flatten(2).mT if hidden.ndim == 4 else hidden).float()
    tokens = hidden[:, prefix:]
    summary = hidden[:, 0] if prefix else tokens.mean(dim=1)
    pooled = summary if pooled is None else pooled.flatten(1).float()
    return Features(pooled, tokens, summary, None if logits is None else logits.float())


def _cut(model: nn.Module, depth: int, name: str) -> None:
    """Keep the first `depth` transformer blocks, or stages of a convolutional network."""
    if hasattr(model, "prune_intermediate_layers") and hasattr(model, "layer4"):
        model.prune_intermediate_layers([min(depth, 4)])  # type: ignore[operator]
        return
    for module in model.modules():
        for key, blocks in module.named_children():
            if key in ("blocks", "layer", "layers", "stages") and isinstance(
                blocks, nn.ModuleList | nn.Sequential
            ):
                setattr(module, key, blocks[:depth])
                return
    raise ModelError(f"cannot find the blocks of {name} to cut it short")


def _is_clip(config: dict[str, Any]) -> bool:
    """Whether a timm model's head is CLIP's projection, which fine-tuning would have replaced."""
    return "_clip_" in config.get("architecture", "") and "ft_" not in (config.get("tag") or "")


class TimmSurrogate(Surrogate):
    model: Any

    def __init__(
        self, model: Any, *, name: str = "model", size: int | None = None, depth: int | None = None
    ) -> None:
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(model)
        if size:
            config["input_size"] = (3, size, size)
            if hasattr(model, "set_input_size"):
                model.set_input_size(img_size=(size, size))
        if depth:
            _cut(model, depth, name)
        super().__init__(name, model, tuple(config["input_size"][1:]), config["mean"], config["std"])
        self.whole, self.projects = not depth, _is_clip(getattr(model, "pretrained_cfg", {}))
        self.has_head = not depth and model.num_classes > 0 and not self.projects
        self.resample = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
        self.short_side = int(self.size[0] / config["crop_pct"]) if config["crop_mode"] == "center" else None
        self.preprocess = create_transform(**config)

    def encode(self, inputs: Tensor) -> Features:
        hidden = self.model.forward_features(inputs.contiguous(memory_format=torch.channels_last))
        pooled = self.model.forward_head(hidden, pre_logits=not self.projects) if self.whole else None
        logits = self.model.forward_head(hidden) if self.has_head else None
        if getattr(self.model, "output_fmt", None) == "NHWC":
            hidden = hidden.flatten(1, 2)
        return _features(hidden, getattr(self.model, "num_prefix_tokens", 0), pooled, logits)


class TransformersSurrogate(Surrogate):
    """A vision model, an image classifier, or the image side of a CLIP, SigLIP or VLM."""

    model: Any

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        name: str = "model",
        size: int | None = None,
        depth: int | None = None,
    ) -> None:
        has_head = "ForImageClassification" in type(model).__name__ and not depth
        tower = model.get_encoder("image").base_model
        side = size or _input_side(processor, tower.config)
        if depth:
            _cut(tower, depth, name)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0], [1])
        super().__init__(name, model if has_head else tower, (side, side), mean, std)
        self.tower, self.has_head, self.whole = tower, has_head, not depth
        self.projection = getattr(model, "visual_projection", nn.Identity()).requires_grad_(False)
        self.options = (
            {"interpolate_pos_encoding": True} if side != getattr(tower.config, "image_size", side) else {}
        )
        self.resample = "bilinear" if processor.resample == Image.Resampling.BILINEAR else "bicubic"
        short_side = processor.size.get("shortest_edge")
        self.short_side = short_side and int(short_side / (getattr(processor, "crop_pct", None) or 1))
        self.preprocess = lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]

    def encode(self, inputs: Tensor) -> Features:
        outputs: list[Any] = []
        with self.tower.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            result = self.model(pixel_values=inputs, **self.options)
        hidden, pooled = outputs[0].last_hidden_state, outputs[0].get("pooler_output")
        patch = getattr(self.tower.config, "patch_size", None)
        extra = hidden.shape[1] - (self.size[0] // patch) ** 2 if hidden.ndim == 3 and patch else 0
        pooled = self.projection(pooled) if self.whole and pooled is not None else None
        return _features(hidden, max(extra, 0), pooled, result.logits if self.has_head else None)


class ProjectorSurrogate(Surrogate):
    """A VLM whose tower takes no plain image tensor. Its tokens are those given to the language model."""

    def __init__(self, adapter: Adapter, *, size: int | None = None, depth: int | None = None) -> None:
        super().__init__(adapter.name, adapter.model, (size or 448, size or 448), [0], [1])
        self.has_head, self.short_side = False, None
        self.read = adapter.encoder(f"vision.{depth - 1}" if depth else "projector")

    def normalise(self, pixels: Tensor) -> Tensor:
        return self.resize(pixels, self.size)

    def encode(self, inputs: Tensor) -> Features:
        return _features(self.read(inputs), 0, None, None)


def _input_side(processor: Any, config: Any) -> int:
    if getattr(processor, "do_center_crop", False):
        return processor.crop_size["height"]
    return (
        getattr(config, "image_size", None) or processor.size.get("height") or processor.size["shortest_edge"]
    )


def load_surrogate(
    name: str,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    depth: int | None = None,
    size: int | None = None,
) -> Surrogate:
    """Load a hub model or local folder, by default in the device's fastest dtype.

    `depth` keeps only the first blocks, and so no head. `size` replaces the model's input side.
    """
    if any(value is not None and value < 1 for value in (depth, size)):
        raise UsageError("depth and size must be positive")
    device = pick_device(device)
    dtype = dtype or fast_dtype(device)
    try:
        config = read_config(name)
        if "model_type" not in config:
            surrogate: Surrogate = TimmSurrogate(_load_timm(name), name=name, size=size, depth=depth)
        elif config["model_type"] in _OWN_LAYOUT:
            surrogate = ProjectorSurrogate(
                load_model(name, device=device, dtype=dtype), size=size, depth=depth
            )
        else:
            import transformers

            kind = getattr(transformers, (config.get("architectures") or [""])[0], transformers.AutoModel)
            model = kind.from_pretrained(name, dtype=dtype)
            processor = transformers.AutoImageProcessor.from_pretrained(name)
            surrogate = TransformersSurrogate(model, processor, name=name, size=size, depth=depth)
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot load {name!r} as a vision encoder: {str(error).splitlines()[0]}") from error
    return surrogate.to(device).cast(dtype)


def _load_timm(name: str) -> nn.Module:
    import timm

    if Path(name).is_dir():
        return timm.create_model(f"local-dir:{name}", pretrained=True)
    if name.startswith("timm/vit_") and "_clip_" in name and name.endswith(".openai"):
        # These are OpenCLIP checkpoints, and were trained with QuickGELU, which their config does not say.
        return timm.create_model(
            name.removeprefix("timm/").replace("_clip_", "_clip_quickgelu_"),
            pretrained=True,
            pretrained_cfg_overlay={"hf_hub_filename": "open_clip_pytorch_model.bin"},
        )
    return timm.create_model(f"hf-hub:{name}", pretrained=True)


def read_config(name: str) -> dict[str, Any]:
    """A model's config.json. timm's has no `model_type`."""
    from huggingface_hub import hf_hub_download

    try:
        path = (
            Path(name, "config.json") if Path(name).is_dir() else Path(hf_hub_download(name, "config.json"))
        )
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{name!r} is neither a model folder nor a hub model that can be reached") from error


def model_kind(name: str) -> ModelKind:
    """What a model is for, from its configuration alone."""
    config = read_config(name)
    architecture = " ".join(config.get("architectures") or ())
    if "ForConditionalGeneration" in architecture:
        return "vlm"
    if "model_type" in config:
        return "classifier" if "ForImageClassification" in architecture else "encoder"
    has_head = config.get("num_classes") and not _is_clip(config | config.get("pretrained_cfg", {}))
    return "classifier" if has_head else "encoder"
