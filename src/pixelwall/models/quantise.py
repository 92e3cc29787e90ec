"""Rewrites a frozen graph so that its linear layers run in 8-bit integers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.models.frozen import Frozen, Program
from pixelwall.models.int8 import Grid, Linear

_LINEAR, _GELU = "aten.linear.default", "aten.gelu.default"


def input_ranges(program: Program, tensors: dict[str, Tensor], examples: Tensor) -> dict[str, Tensor]:
    """By the name of its weight, the least and the most [2, channels] that each linear layer is given."""
    ranges: dict[str, Tensor] = {}

    def watched(name: str, inputs: Tensor, *parameters: Tensor) -> Tensor:
        ranges[name] = torch.stack(inputs.flatten(0, -2).float().aminmax(dim=0))
        return functional.linear(inputs, *parameters)

    steps = [
        [name, partial(watched, args[1]["tensor"]) if operator == _LINEAR else operator, args, kwargs]
        for name, operator, args, kwargs in program["steps"]
    ]
    Frozen(program | {"steps": steps}, tensors)(examples)
    return ranges


class Quantiser:
    """Graphs of one model at several input sizes share its layers."""

    def __init__(self, tensors: dict[str, Tensor], ranges: Mapping[str, Tensor]) -> None:
        self._tensors, self._ranges = tensors, ranges
        self._layers: dict[str, Linear] = {}

    def __call__(self, program: Program) -> Frozen:
        makers = {step[0]: step for step in program["steps"]}
        # In `linear, GELU, linear` the first layer applies the GELU and hands bytes straight to the second.
        hidden: dict[str, Grid] = {}
        for _, operator, args, _ in program["steps"]:
            maker = makers.get(args[0]["value"]) if operator == _LINEAR else None
            if maker and maker[1] == _GELU and makers[maker[2][0]["value"]][1] == _LINEAR:
                grid = Grid.above(*self._ranges[args[1]["tensor"]])
                hidden[maker[0]] = hidden[maker[2][0]["value"]] = grid
        steps: dict[str, list[Any]] = {}

        def add(name: str, call: Callable[[Tensor], Tensor], source: str) -> None:
            steps[name] = [name, call, [{"value": source}], {}]

        for name, operator, args, _ in program["steps"]:
            if operator == _LINEAR:
                source, weight, bias = args[0]["value"], args[1]["tensor"], args[2]["tensor"]
                grid = hidden.get(source) or Grid.around(*self._ranges[weight])
                if source not in hidden:
                    add(f"{source}.bytes", grid.bytes_of, source)
                    source += ".bytes"
                add(name, self._layer(weight, bias, grid, hidden.get(name)), source)
            elif name in hidden:
                add(name, torch.detach, args[0]["value"])
            else:
                steps[name] = makers[name]
        return Frozen(program | {"steps": list(steps.values())}, self._tensors)

    def _layer(self, name: str, bias: str, grid: Grid, into: Grid | None) -> Linear:
        if name not in self._layers:
            weight = self._tensors[name]
            self._layers[name] = Linear(weight, self._tensors[bias], grid, into or weight.dtype)
        return self._layers[name]
