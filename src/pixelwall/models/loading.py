"""Finds a model's family, and loads models by hub name or folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pixelwall.core.errors import ModelError
from pixelwall.models import vlm_families
from pixelwall.models.adapter import Adapter
from pixelwall.models.families import Family, Timm
from pixelwall.models.preprocessing import settings_of, timm_settings, with_changes
from pixelwall.models.runtime import fast_dtype, pick_device

_PLAIN = "vit deit dinov2 dinov2_with_registers clip clip_vision_model siglip siglip_vision_model"

FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(_PLAIN.split(), Family),
    "idefics3": vlm_families.Idefics3,
    "smolvlm": vlm_families.Idefics3,
    "qwen2_vl": vlm_families.Qwen2Vl,
    "qwen2_5_vl": vlm_families.Qwen2Vl,
    "llava": vlm_families.Vlm,
    "blip-2": vlm_families.Blip2,
    "instructblip": vlm_families.InstructBlip,
    "florence2": vlm_families.Florence2,
}
"""By transformers' `model_type`."""


def family_of(model: Any) -> Family:
    if hasattr(model, "num_prefix_tokens") and hasattr(model, "patch_embed") and hasattr(model, "blocks"):
        return Timm(model)
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind not in FAMILIES:
        raise _unsupported(kind)
    return FAMILIES[kind](model)


def name_of(model: Any) -> str | None:
    """The hub name or folder that a model says it came from."""
    timm_name = getattr(model, "pretrained_cfg", {}).get("hf_hub_id") or ""
    return (
        getattr(model, "name_or_path", None) or timm_name.partition("@")[0] or None
    )  # timm adds the revision.


def load_model(
    name: str,
    *,
    revision: str | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Adapter:
    """Loads a transformers or timm model, frozen, from the hub or a folder.

    `preprocessing` replaces settings of its image processor, such as `do_image_splitting`. The default
    precision is the device's fastest. No code from the hub is run.
    """
    place = pick_device(device)
    dtype = dtype or fast_dtype(place)
    name, revision, config = _locate(name, revision)
    try:
        if "architecture" in config:
            model, settings = _load_timm(name, revision, dtype)
        else:
            model, settings = _load_transformers(name, revision, dtype, config)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot load the model {name}: {error}") from error
    family = family_of(model.to(place).eval().requires_grad_(False))
    return Adapter(family, with_changes(settings, preprocessing or {}), name, revision)


def _unsupported(kind: str) -> ModelError:
    return ModelError(
        f"models of type {kind!r} are not supported. These are: timm's ViTs, and transformers' "
        + ", ".join(FAMILIES)
    )


def _locate(name: str, revision: str | None) -> tuple[str, str | None, dict[str, Any]]:
    """The name to record, the exact revision, and the model's config.json."""
    from transformers.utils import cached_file

    local = Path(name).is_dir()
    try:
        file = Path(cached_file(name, "config.json", revision=revision))
        config = json.loads(file.read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f"cannot find the model {name}: give a hub name such as facebook/dinov2-small or a folder with "
            f"config.json ({str(error).splitlines()[0]})"
        ) from error
    return (str(Path(name).resolve()), None, config) if local else (name, file.parent.name, config)


def _load_timm(name: str, revision: str | None, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    import timm

    model = timm.create_model(
        f"hf-hub:{name}@{revision}" if revision else f"local-dir:{name}", pretrained=True
    )
    family_of(model)
    return model.to(dtype), timm_settings(model)


def _load_transformers(
    name: str, revision: str | None, dtype: torch.dtype, config: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    import transformers

    if (kind := config.get("model_type")) not in FAMILIES:
        raise _unsupported(str(kind))
    model_class = getattr(
        transformers, (config.get("architectures") or ["AutoModel"])[0], transformers.AutoModel
    )
    model = model_class.from_pretrained(name, revision=revision, dtype=dtype)
    processor = transformers.AutoImageProcessor.from_pretrained(
        name, revision=revision, trust_remote_code=False
    )
    return model, settings_of(processor)
