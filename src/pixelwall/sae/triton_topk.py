"""The grouped top-k as one GPU kernel, which reads each score once. For 16-bit floats."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _in_order(bits):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """Integers that sort as the floats with these bits do, with the low half free for an index."""
    bits = bits.to(tl.int32)
    return (bits ^ ((bits >> 15) & 0x7FFF)) << 16


@triton.jit
def _kernel(scores, indices, size: tl.constexpr, groups: tl.constexpr, k: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    row = tl.program_id(0).to(tl.int64)
    scores += row * size * groups
    group = tl.arange(0, groups)
    peaks = _in_order(tl.load(scores + group))
    for member in tl.static_range(1, size):
        peaks = tl.maximum(peaks, _in_order(tl.load(scores + member * groups + group)))
    best = tl.topk(peaks | group, k) & 0xFFFF
    places = tl.reshape(tl.arange(0, size)[:, None] * groups + best[None, :], [size * k])
    kept = tl.topk(_in_order(tl.load(scores + places)) | places, k) & 0xFFFF
    tl.store(indices + row * k + tl.arange(0, k), kept.to(tl.int64))


def top_k_indices(scores: Tensor, k: int, size: int) -> Tensor:
    """For contiguous [tokens, latents] in groups of `size`. Latents, `k` and `size` are powers of two."""
    indices = torch.empty(len(scores), k, dtype=torch.long, device=scores.device)
    with torch.cuda.device_of(scores):
        _kernel[(len(scores),)](
            scores.view(torch.int16), indices, size, scores.shape[1] // size, k, num_warps=4
        )
    return indices
