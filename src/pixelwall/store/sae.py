"""SAE folders in sparsify's layout: one subfolder a layer, each with cfg.json and sae.safetensors."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from pixelwall.core.errors import DetectorError
from pixelwall.store.folder import atomic_folder

CONFIG = "cfg.json"
WEIGHTS = "sae.safetensors"
_PLAIN_TOP_K = {"activation": "topk", "skip_connection": False, "transcode": False}


class SavedSae(NamedTuple):
    k: int
    tensors: dict[str, Tensor]
    """encoder.weight, encoder.bias, W_dec and b_dec."""


def write_sae(folder: Path, sae: SavedSae) -> None:
    latents, width = sae.tensors["encoder.weight"].shape
    config = _PLAIN_TOP_K | {
        "expansion_factor": max(1, latents // width),
        "normalize_decoder": True,
        "num_latents": latents,
        "k": sae.k,
        "multi_topk": False,
        "d_in": width,
    }
    with atomic_folder(folder) as staged:
        safetensors.torch.save_file(
            {name: value.cpu() for name, value in sae.tensors.items()}, staged / WEIGHTS
        )
        (staged / CONFIG).write_text(json.dumps(config) + "\n")


def read_sae(folder: Path) -> SavedSae:
    try:
        config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        tensors = safetensors.torch.load_file(folder / WEIGHTS)
        width, k = int(config["d_in"]), int(config["k"])
        latents = config.get("num_latents") or width * config["expansion_factor"]
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise DetectorError(f"{folder} is not a whole SAE folder: {type(error).__name__}: {error}") from error
    for key, plain in _PLAIN_TOP_K.items():
        if config.get(key, plain) != plain:
            raise DetectorError(f"{folder} has {key}={config[key]!r}; only plain top-k SAEs are supported")
    shapes = {
        "encoder.weight": (latents, width),
        "encoder.bias": (latents,),
        "W_dec": (latents, width),
        "b_dec": (width,),
    }
    if {name: tuple(value.shape) for name, value in tensors.items()} != shapes or not 0 < k <= latents:
        raise DetectorError(f"{folder} is corrupt: its weights do not fit {CONFIG}")
    if not all(value.isfinite().all() for value in tensors.values()):
        raise DetectorError(f"{folder} is corrupt: it has weights that are not finite")
    return SavedSae(k, tensors)


def layer_folders(root: Path) -> dict[str, Path]:
    """The SAE folders in `root`, by layer."""
    return {config.parent.name: config.parent for config in sorted(root.glob(f"[!.]*/{CONFIG}"))}
