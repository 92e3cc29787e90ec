"""Reads image tokens out of one call of a model."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pixelwall.core.errors import ModelError
from pixelwall.models.families import Family, HookPoint, Inputs, Views


class Tap:
    """Hooks that live for one call and hear only the thread that made it.

    `on_complete` runs inside the model as soon as the last layer has fired, so raising there stops it.
    """

    def __init__(
        self,
        family: Family,
        points: Sequence[HookPoint],
        inputs: Inputs,
        on_complete: Callable[[dict[str, Views]], None] = lambda found: None,
        *,
        copies: bool = False,
    ) -> None:
        self._family, self._inputs, self._on_complete, self._copies = family, inputs, on_complete, copies
        self._points = {point.name: point for point in points}
        self._thread = threading.get_ident()
        self._handles: list[RemovableHandle] = []
        self._waiting = set(self._points)
        self._found: dict[str, Views] = {}

    def __enter__(self) -> Self:
        for point in self._points.values():
            self._handles.append(point.module.register_forward_hook(partial(self._record, point)))
        # A silent layer must be noticed before the first token, not when `generate` returns.
        if self._family.language_path and (head := self._family.model.get_output_embeddings()) is not None:
            self._handles.append(head.register_forward_pre_hook(lambda *_: self._require_all()))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        if error_type is None:
            self._require_all()

    def _require_all(self) -> None:
        if self._waiting and threading.get_ident() == self._thread:
            raise ModelError(
                f"the hook on {', '.join(sorted(self._waiting))} never fired: this call does not run it"
            )

    def _record(self, point: HookPoint, module: Any, args: Any, output: Any) -> None:
        if threading.get_ident() != self._thread or point.name not in self._waiting:
            return
        hidden = output if isinstance(output, Tensor) else output[0]
        self._waiting.remove(point.name)
        # Later layers may write to it in place.
        hidden = hidden.clone() if self._waiting else hidden
        self._found[point.name] = self._family.image_tokens(point, hidden, self._inputs, self._copies)
        if not self._waiting:
            found, self._found = self._found, {}
            self._on_complete(found)
