"""The detector folder: `detector.json` and one safetensors file named after its own hash.

Replacing the JSON file is the single step that switches to new weights, so a killed write leaves
the old detector whole.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pixelwall.core.errors import DetectorError
from pixelwall.store.folder import write_atomic

INDEX = "detector.json"
FORMAT = "pixelwall-detector"
VERSION = 1
_WEIGHTS_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def pack(content: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], bytes]:
    """The index and the weights file, as they are saved."""
    # Copies, because safetensors refuses tensors that share memory.
    weights = safetensors.torch.save(
        {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    )
    return {"format": FORMAT, "version": VERSION, "weights": _weights_name(weights), **content}, weights


def write_bundle(folder: Path, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    index, weights = pack(content, tensors)
    write_atomic(folder / index["weights"], weights)
    write_atomic(folder / INDEX, (json.dumps(index, indent=2, allow_nan=False) + "\n").encode())
    for file in folder.iterdir():
        if _WEIGHTS_NAME.fullmatch(file.name) and file.name != index["weights"]:
            file.unlink()


def read_bundle(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (folder / INDEX).is_file():
        why = "it is a file" if folder.is_file() else f"it has no {INDEX}"
        raise DetectorError(
            f"{folder} is not a detector folder: {why if folder.exists() else 'it does not exist'}"
        )
    try:
        content = json.loads((folder / INDEX).read_bytes())
    except (ValueError, RecursionError) as error:
        raise DetectorError(f"{folder / INDEX} is corrupt: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise DetectorError(f"{folder / INDEX} is not a Pixelwall detector")
    version = content.pop("version", None)
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        advice = "it is from a newer Pixelwall, so upgrade" if newer else "it is corrupt"
        raise DetectorError(f"{folder} has format version {version!r}, not {VERSION}: {advice}")
    name = str(content.pop("weights", None))
    if not _WEIGHTS_NAME.fullmatch(name) or not (folder / name).is_file():
        raise DetectorError(f"{folder} is corrupt: its weights file {name!r} is missing")
    weights = (folder / name).read_bytes()
    if _weights_name(weights) != name:
        raise DetectorError(f"{folder} is corrupt: {name} does not match its checksum")
    return content, safetensors.torch.load(weights)


def _weights_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"
