"""A module's exported graph as plain data, which loads in milliseconds.

Importing transformers, or loading with `torch.export.load`, takes longer than importing torch itself.
A frozen graph is a JSON list of ATen calls and a dictionary of tensors. Whatever does not depend on the
input is worked out when it is frozen.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Program = dict[str, Any]
"""`input` is a name, `steps` a list of [name, operator, args, kwargs], and `output` a structure of names.

An operator is a name or, in a program that is never saved, any callable.
"""

_SKIPPED = ("aten._assert_tensor_metadata.default",)
_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {"getitem": operator.getitem, "mul": operator.mul}


def freeze(module: nn.Module, example: Tensor, tag: str) -> tuple[Program, dict[str, Tensor]]:
    """Exports a module of one tensor, for any batch size. Folded constants get `tag` in their names."""
    exported = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    signature = exported.graph_signature
    paths = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    known: dict[str, Any] = {name: exported.state_dict[path].detach() for name, path in paths.items()}
    tensors: dict[str, Tensor] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            if value.name not in known:
                return {"value": value.name}
            name = paths.get(value.name, f"{tag}.{value.name}")
            tensors[name] = known[value.name].contiguous()
            return {"tensor": name}
        if isinstance(value, list | tuple):
            return [encoded(item) for item in value]
        return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value

    steps = []
    for node in exported.graph.nodes:
        if node.op != "call_function" or str(node.target) in _SKIPPED:
            continue
        if all(source.name in known for source in node.all_input_nodes):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: known[source.name])
            known[node.name] = node.target(*args, **kwargs)
        else:
            name = node.target.__name__ if node.target in _PYTHON_OPERATORS.values() else str(node.target)
            steps.append(
                [node.name, name, encoded(node.args), {k: encoded(v) for k, v in node.kwargs.items()}]
            )
    return {
        "input": signature.user_inputs[0],
        "steps": steps,
        "output": list(signature.user_outputs),
    }, tensors


class Frozen:
    """Runs a frozen graph, returning the module's outputs as a flat list. Gradients reach the input."""

    def __init__(self, program: Program, tensors: dict[str, Tensor]) -> None:
        self._program, self._tensors = program, tensors
        self._calls = [_operator(step[1]) for step in program["steps"]]
        # Dropping each value after its last use keeps the working set in the CPU's cache.
        last_use = {name: index for index, step in enumerate(program["steps"]) for name in _names(step[2:])}
        self._spent: list[list[str]] = [[] for _ in self._calls]
        for name in last_use.keys() - set(program["output"]):
            self._spent[last_use[name]].append(name)

    def __call__(self, batch: Tensor) -> list[Tensor]:
        values = {self._program["input"]: batch}

        def decoded(item: Any) -> Any:
            if isinstance(item, dict):
                ((kind, name),) = item.items()
                return (values if kind == "value" else self._tensors if kind == "tensor" else vars(torch))[
                    name
                ]
            return [decoded(part) for part in item] if isinstance(item, list) else item

        for (name, _, args, kwargs), call, spent in zip(
            self._program["steps"], self._calls, self._spent, strict=True
        ):
            values[name] = call(*decoded(args), **{key: decoded(item) for key, item in kwargs.items()})
            for used in spent:
                del values[used]
        return [values[name] for name in self._program["output"]]


def _names(item: Any) -> list[str]:
    if isinstance(item, dict):
        return [item["value"]] if item.keys() == {"value"} else _names(list(item.values()))
    return [name for part in item for name in _names(part)] if isinstance(item, list) else []


def _operator(name: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(name):
        return name
    if name in _QUICKER | _PYTHON_OPERATORS:
        return (_QUICKER | _PYTHON_OPERATORS)[name]
    _, packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On a few hundred bfloat16 tokens, two plain products take half the time of the fused CPU kernel."""
    if query.dtype != torch.bfloat16 or args or kwargs.keys() != {"scale"}:
        return nn.functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    images = zip(query * kwargs["scale"], key, value, strict=True)
    return torch.stack([((q @ k.mT).softmax(-1) @ v).transpose(0, 1) for q, k, v in images]).transpose(1, 2)


def _convolution(pixels: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any) -> Tensor:
    """Cutting a picture into patches is a plain product, which takes a third of the time as one."""
    side = weight.shape[-1]
    if args != ([side, side],) or weight.shape[-2] != side:
        return nn.functional.conv2d(pixels, weight, bias, *args)
    patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return nn.functional.linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2)


_QUICKER: dict[str, Callable[..., Any]] = {
    "aten.scaled_dot_product_attention.default": _attention,
    "aten.conv2d.default": _convolution,
}
