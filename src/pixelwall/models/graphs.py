"""CUDA graphs, for calls so small that launching their kernels takes longer than running them."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_SIZES = (16, 4, 1)
_WARM_UP = 3


class Graphed:
    """Calls `function` on a batch, replaying a recording for small ones. Each row must be independent."""

    def __init__(self, function: Callable[[Tensor], Tensor], row: Tensor) -> None:
        """`row` has the shape, type and device of one input. Recording is done here, once."""
        self._function, self._lock, self._device = function, threading.Lock(), row.device
        self._recordings: list[tuple[Tensor, torch.cuda.CUDAGraph, Tensor]] = []
        with torch.inference_mode(), torch.cuda.device(row.device):
            for size in _SIZES:
                inputs = row.expand(size, *row.shape).contiguous(memory_format=torch.channels_last).clone()
                for _ in range(_WARM_UP):
                    function(inputs)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    outputs = function(inputs)
                self._recordings.insert(0, (inputs, graph, outputs))

    def __call__(self, batch: Tensor) -> Tensor:
        for inputs, graph, outputs in self._recordings:
            if len(batch) <= len(inputs) and batch.shape[1:] == inputs.shape[1:]:
                with self._lock, torch.cuda.device(self._device):
                    inputs[: len(batch)] = batch
                    graph.replay()
                    result = outputs[: len(batch)].clone()
                    torch.cuda.current_stream().synchronize()  # The next thread may be on another stream.
                return result
        return self._function(batch)
