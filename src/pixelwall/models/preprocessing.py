"""A model's preprocessing as plain settings that can be saved, compared and run again."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pixelwall.core.errors import ImageError, ModelError, UsageError

Preprocessing = dict[str, Any]
"""The settings of a transformers image processor, with its class under `image_processor_type`."""

Pictures = Sequence[Image.Image] | Tensor
"""8-bit RGB pictures, or pixels [batch, 3, height, width] in [0, 1], which keep their gradient."""

MAX_ASPECT = 200
"""Qwen refuses more, and resizing by the shorter side would take gigabytes."""

_TYPE = "image_processor_type"
_NO_EFFECT_ON_PIXELS = {"processor_class", "data_format", "return_row_col_info", "do_convert_rgb", "device"}


def settings_of(processor: Any) -> Preprocessing:
    """The settings of an image processor, or of the one inside a processor."""
    image_processor = getattr(processor, "image_processor", processor)
    if not hasattr(image_processor, "to_json_string"):
        raise UsageError(f"{type(processor).__name__} is not a transformers processor or image processor")
    settings = json.loads(image_processor.to_json_string())
    return {
        key: value for key, value in settings.items() if key not in _NO_EFFECT_ON_PIXELS and value is not None
    }


def timm_settings(model: Any) -> Preprocessing:
    """timm's evaluation transform, as the settings of the image processor that does the same."""
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(model)
    height, width = getattr(model.patch_embed, "img_size", None) or config["input_size"][1:]
    scaled = {"height": int(height / config["crop_pct"]), "width": int(width / config["crop_pct"])}
    squash = config["crop_mode"] == "squash" or height != width
    return {
        _TYPE: "CLIPImageProcessor",
        "size": scaled if squash else {"shortest_edge": scaled["height"]},
        "crop_size": {"height": height, "width": width},
        "resample": int(Image.Resampling[config["interpolation"].upper()]),
        "image_mean": list(config["mean"]),
        "image_std": list(config["std"]),
    }


def build_processor(settings: Mapping[str, Any]) -> Any:
    import transformers

    name = str(settings.get(_TYPE))
    if not name.endswith("ImageProcessor") or not hasattr(transformers, name):
        raise ModelError(f"transformers has no image processor {name!r}")
    return getattr(transformers, name)(**{key: value for key, value in settings.items() if key != _TYPE})


def with_changes(settings: Preprocessing, changes: Mapping[str, Any]) -> Preprocessing:
    """Complete settings, with some replaced. A name that the processor would ignore is refused."""
    settings = settings_of(build_processor(settings))
    known = set(settings) | ({"min_pixels", "max_pixels"} if "merge_size" in settings else set())
    if unknown := sorted(set(changes) - known):
        raise UsageError(
            f"unknown preprocessing setting {unknown[0]!r}; there are {', '.join(sorted(known))}"
        )
    try:
        processor = build_processor({**settings, **changes})
        if changes:
            run_processor(processor, [Image.new("RGB", (224, 224))])
    except Exception as error:  # Its validators raise several types, none of them a ValueError.
        raise UsageError(f"cannot preprocess with {dict(changes)}: {error}") from error
    return settings_of(processor)


def differences(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}={value}, but the processor has {key}={given.get(key)}"
        for key, value in recorded.items()
        if key != _TYPE and given.get(key) != value
    ]


def out_of_range(pixel_values: Tensor, settings: Mapping[str, Any]) -> str | None:
    """Names the normalisation if no picture could have given these values under it."""
    mean, std = mean_and_std(settings)
    low, high = map(float, pixel_values.detach().aminmax())
    # Resampling floating-point pixels overshoots a little.
    if low < ((-0.25 - mean) / std).min() or high > ((1.25 - mean) / std).max():
        shown = f"image_mean={settings.get('image_mean')} and image_std={settings.get('image_std')}"
        return f"{shown}, but these pixel values run from {low:.3g} to {high:.3g}"
    return None


def mean_and_std(settings: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    mean, std = (
        (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0.0, 1.0)
    )
    return torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)


def squeezed(picture: Image.Image) -> Image.Image:
    """The picture, with its longer side shrunk if past `MAX_ASPECT`, so that it can still be scanned."""
    longest = MAX_ASPECT * min(picture.size)
    if max(picture.size) <= longest:
        return picture
    return picture.resize((min(picture.width, longest), min(picture.height, longest)))


def run_processor(processor: Any, pictures: Pictures, **text: Any) -> dict[str, Any]:
    """Runs an image processor, or a whole processor given `text`, with one picture a batch row."""
    options: dict[str, Any] = {}
    if isinstance(pictures, Tensor):
        options = {"do_rescale": False, "input_data_format": "channels_first"}
        if getattr(processor, "image_processor", processor).resample == Image.Resampling.LANCZOS:
            options["resample"] = Image.Resampling.BICUBIC  # Lanczos is not differentiable on every device.
    images = list(pictures)
    for image in images:
        sides = image.shape[-2:] if isinstance(image, Tensor) else image.size
        if max(sides) > MAX_ASPECT * min(sides):
            raise ImageError(f"one side of the image is more than {MAX_ASPECT} times the other")
    nested = hasattr(getattr(processor, "image_processor", processor), "do_image_splitting")
    batch = [[image] for image in images] if nested else images
    return dict(processor(images=batch, return_tensors="pt", **text, **options))
