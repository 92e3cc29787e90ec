"""Reads or rewrites the attention maps of a vision transformer, for one call on one thread.

Fused attention never forms a map. Rather than switch it off on modules that other threads share, this
intercepts the call of `scaled_dot_product_attention` itself, which timm and transformers both make.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from pixelwall.core.errors import ModelError
from pixelwall.models.families import Family

Edit = Callable[[int, Tensor, Tensor], Tensor]
"""Attention [rows, heads, tokens, tokens], from a block's index, logits of that shape and input tokens."""

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


class EditedAttention(TorchFunctionMode):
    """While entered, `edit` stands in for the softmax of `blocks`.

    With `rows`, only those batch rows are edited, and the others keep their exact result.
    """

    def __init__(
        self, family: Family, blocks: Iterable[int], edit: Edit, rows: list[int] | None = None
    ) -> None:
        super().__init__()
        self._rows = slice(None) if rows is None else rows
        self._blocks = {index: family.point(f"vision.{index}").module for index in blocks}
        self._edit = edit
        self._thread = threading.get_ident()
        self._handles: list[RemovableHandle] = []
        self._open: tuple[int, Tensor] | None = None

    def __enter__(self) -> Self:
        for index, block in self._blocks.items():
            self._handles.append(block.register_forward_pre_hook(partial(self._enter_block, index)))
            self._handles.append(block.register_forward_hook(self._leave_block))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        for handle in self._handles:
            handle.remove()
        super().__exit__(*error)

    def _enter_block(self, index: int, block: Any, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._open = index, args[0]

    def _leave_block(self, *_: Any) -> None:
        if threading.get_ident() == self._thread and self._open is not None:
            raise ModelError(
                f"cannot reach the attention map of vision.{self._open[0]}; "
                "load the model with attn_implementation='sdpa'"
            )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        fused = func is functional.scaled_dot_product_attention
        if self._open is None or not (fused or func in _SOFTMAXES):
            return func(*args, **kwargs)
        (index, tokens), rows, self._open = self._open, self._rows, None
        if fused:
            if kwargs.get("attn_mask") is not None or kwargs.get("is_causal"):
                raise ModelError("masked attention cannot be read or gated")
            query, key, value = (tensor[rows] for tensor in args[:3])
            logits = query * (kwargs.get("scale") or query.shape[-1] ** -0.5) @ key.mT
            edited = self._edit(index, logits, tokens[rows]).to(value.dtype) @ value
        else:
            edited = self._edit(index, args[0][rows], tokens[rows])
        if isinstance(rows, slice):
            return edited
        result = func(*args, **kwargs).clone()
        result[rows] = edited.to(result.dtype)
        return result
