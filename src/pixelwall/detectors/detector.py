"""A detector: typed parts, calibrated together, and the record of what they were fitted for."""

import hashlib
import json
import os
import pkgutil
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, ValidationError
from torch import Tensor, nn

from pixelwall.core.errors import DetectorError
from pixelwall.core.settings import Settings, describe_invalid
from pixelwall.detectors.part import Part, Scorer
from pixelwall.detectors.record import DetectorRecord
from pixelwall.store.bundle import pack, read_bundle, write_bundle

SHIPPED = Path(__file__).parent / "shipped"


class _SavedPart(Settings):
    type: str
    config: dict[str, JsonValue]


class _Saved(DetectorRecord):
    parts: list[_SavedPart]


class Detector:
    def __init__(self, record: DetectorRecord, parts: Sequence[Part]) -> None:
        self.record = record
        self.parts = tuple(parts)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Reads a detector folder, or the shipped detector."""
        folder = SHIPPED if path is None else Path(path)
        content, tensors = read_bundle(folder)
        try:
            saved = _Saved.model_validate(content)
            parts = [_build(part) for part in saved.parts]
            nn.ModuleList(parts).eval().requires_grad_(False).load_state_dict(tensors)
        except ValidationError as error:
            raise DetectorError(f"{folder} is corrupt: {describe_invalid(error)}") from error
        except (RuntimeError, ValueError) as error:
            raise DetectorError(f"{folder} is corrupt: its weights do not fit its parts") from error
        if not parts or not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise DetectorError(f"{folder} is corrupt: it has no parts, or weights that are not finite")
        return cls(DetectorRecord.model_validate(saved.model_dump(exclude={"parts"})), parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_bundle(Path(path), *self._contents())

    @property
    def scorers(self) -> list[Scorer]:
        return [part for part in self.parts if isinstance(part, Scorer)]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, the settings or the threshold."""
        index, _ = pack(*self._contents())
        return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()[:16]

    def with_record(self, **changes: Any) -> Self:
        return type(self)(DetectorRecord.model_validate(dict(self.record) | changes), self.parts)

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        parts = [
            {"type": part.type_name, "config": part.config.model_dump(mode="json")} for part in self.parts
        ]
        return self.record.model_dump(mode="json") | {"parts": parts}, nn.ModuleList(self.parts).state_dict()


def _build(saved: _SavedPart) -> Part:
    """A part of type `x` is defined in the module `x` of this package; nothing else is ever imported."""
    if saved.type in {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}:
        for value in vars(import_module(f"{__package__}.{saved.type}")).values():
            if isinstance(value, type) and getattr(value, "type_name", None) == saved.type:
                part_type: Any = value
                return part_type(part_type.config_type.model_validate(saved.config))
    raise DetectorError(f"the detector has a part of unknown type {saved.type!r}; upgrade Pixelwall")
