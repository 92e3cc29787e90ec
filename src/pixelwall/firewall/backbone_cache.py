"""Gets a window detector its backbone: on a CPU, as a frozen graph cached on disk."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from pixelwall.detectors.adapter import Adapter
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.record import ModelRecord
from pixelwall.detectors.window_settings import WindowSettings
from pixelwall.models import int8
from pixelwall.models.backbone import FINAL, Backbone
from pixelwall.models.frozen import Frozen, Program, freeze
from pixelwall.models.quantise import Quantiser, input_ranges
from pixelwall.store.folder import write_atomic

Tokens = Callable[[Tensor], Mapping[str, Tensor]]

_LAYOUT = 2
"""Raised when the file's contents change."""
_RANGE = "range of "


class Backbones(NamedTuple):
    exact: Tokens
    int8: Callable[[], Tokens] | None = None
    """Makes one that is quicker, less precise, and without gradients."""


class _Wanted(NamedTuple):
    model: ModelRecord
    layers: Sequence[str]
    sides: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    adapters: Sequence[Adapter] = ()

    @classmethod
    def by(cls, detector: Detector, settings: WindowSettings) -> Self:
        adapters = [part for part in detector.parts if isinstance(part, Adapter)]
        layers = detector.scorers[0].layers
        return cls(detector.record.model, layers, settings.sides, settings.mean, settings.std, adapters)

    def built(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        backbone = Backbone(self.model.id, self.model.revision, self.layers, self.mean, self.std)
        for adapter in self.adapters:
            backbone.adapt(adapter())
        return backbone.place(device, dtype)

    def cache_file(self, dtype: torch.dtype) -> Path:
        made_by = (version("pixelwall"), _LAYOUT, torch.__version__, dtype)
        key = hashlib.sha256(repr((made_by, self._replace(adapters=()))).encode())
        for adapter in self.adapters:
            key.update(safetensors.torch.save(adapter.state_dict()))
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        return root / "pixelwall" / f"backbone-{key.hexdigest()[:24]}"


def plain_backbone(
    detector: Detector, settings: WindowSettings, device: torch.device, dtype: torch.dtype
) -> Backbone:
    return _Wanted.by(detector, settings).built(device, dtype)


def load_backbone(
    detector: Detector, settings: WindowSettings, device: torch.device, dtype: torch.dtype
) -> Backbones:
    return _load(_Wanted.by(detector, settings), device, dtype)


def load_encoder(
    detector: Detector, settings: WindowSettings, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """The whole of the backbone's model, as its authors trained it."""
    wanted = _Wanted(detector.record.model, [FINAL], [settings.side], settings.mean, settings.std)
    model = _load(wanted, device, dtype).exact
    return lambda pixels: model(pixels)[FINAL]


def _load(wanted: _Wanted, device: torch.device, dtype: torch.dtype) -> Backbones:
    # Only a commit names weights that cannot change under the cache.
    if device.type != "cpu" or not re.fullmatch("[0-9a-f]{40}", wanted.model.revision or ""):
        return Backbones(wanted.built(device, dtype))
    path = wanted.cache_file(dtype)
    try:
        programs, tensors = _read(path)
    except OSError, ValueError:
        programs, tensors = _frozen(wanted.built(device, dtype), wanted.sides)
        with contextlib.suppress(OSError):  # A read-only home costs time at each start, and nothing else.
            _write(path, programs, tensors)
    ranges = {name.removeprefix(_RANGE): each for name, each in tensors.items() if name.startswith(_RANGE)}

    def tokens(runnable: Callable[[Program], Frozen]) -> Tokens:
        graphs = {int(side): runnable(program) for side, program in programs.items()}
        return lambda pixels: dict(zip(wanted.layers, graphs[pixels.shape[-1]](pixels), strict=True))

    exact = tokens(lambda program: Frozen(program, tensors))
    return Backbones(exact, (lambda: tokens(Quantiser(tensors, ranges))) if int8.available(device) else None)


def _frozen(backbone: Backbone, sides: Sequence[int]) -> tuple[dict[str, Program], dict[str, Tensor]]:
    programs: dict[str, Program] = {}
    tensors: dict[str, Tensor] = {}
    for side in sides:
        programs[str(side)], used = freeze(backbone, torch.zeros(2, 3, side, side), str(side))
        tensors |= used
    ranges = input_ranges(programs[str(sides[0])], tensors, int8.range_pictures(sides[0]))
    return programs, tensors | {_RANGE + name: each for name, each in ranges.items()}


def _write(path: Path, programs: dict[str, Program], tensors: dict[str, Tensor]) -> None:
    """Three parts: a checksum of the rest, one line of JSON, and safetensors."""
    body = json.dumps(programs).encode() + b"\n" + safetensors.torch.save(tensors)
    write_atomic(path, hashlib.sha256(body).digest() + body)


def _read(path: Path) -> tuple[dict[str, Program], dict[str, Tensor]]:
    data = path.read_bytes()
    checksum, body = data[:32], data[32:]
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError("damaged")
    programs, _, tensors = body.partition(b"\n")
    return json.loads(programs), safetensors.torch.load(tensors)
