"""Saves and loads the SAEs of several layers. sparsify reads these folders, and we read its."""

import os
from collections.abc import Mapping
from pathlib import Path

from pixelwall.core.errors import DetectorError
from pixelwall.sae.topk import TopKSae
from pixelwall.store.sae import CONFIG, SavedSae, layer_folders, read_sae, write_sae


def save_saes(saes: Mapping[str, TopKSae], path: str | os.PathLike[str]) -> None:
    for layer, sae in saes.items():
        write_sae(Path(path, layer), SavedSae(sae.k, sae.state_dict()))


def load_saes(path: str | os.PathLike[str]) -> dict[str, TopKSae]:
    """Every SAE in a folder, by layer, in float32."""
    if not (folders := layer_folders(Path(path))):
        raise DetectorError(f"{path} holds no SAEs: it needs one subfolder a layer, each with a {CONFIG}")
    saved = {layer: read_sae(folder) for layer, folder in folders.items()}
    return {layer: TopKSae.from_state(one.tensors, one.k).float() for layer, one in saved.items()}
