"""The top-k sparse autoencoder, with the parameter names and arithmetic of sparsify's."""

import warnings
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.errors import UsageError

# Pre-activations held at once. On a CPU they should stay in cache; a GPU needs more to stay busy.
_CHUNK_CPU = 1 << 22
_CHUNK_GPU = 1 << 28
# Below these, compiling the kernel costs more than it saves; above, an index does not fit in 16 bits.
_KERNEL_LATENTS = (16_384, 32_768, 65_536)


class Codes(NamedTuple):
    """The k strongest latents of each token, in no particular order."""

    values: Tensor
    """[..., k], never negative."""
    indices: Tensor
    """[..., k]"""


def top_k(scores: Tensor, k: int) -> Codes:
    """The k largest of each row of [tokens, latents]: exact, and several times faster than `topk`.

    The k largest entries lie in the k groups with the largest maxima, so one vectorised maximum
    leaves two selections of about sqrt(k * latents) entries each.
    """
    tokens, latents = scores.shape
    size = 1
    while latents % (2 * size) == 0 and 4 * size * size * k <= latents:
        size *= 2
    if size < 4:
        return Codes(*scores.topk(k, sorted=False))
    if (
        scores.is_cuda
        and not scores.requires_grad
        and _kernel_works(latents, k, size, scores.dtype, scores.device)
    ):
        from pixelwall.sae.triton_topk import top_k_indices

        indices = top_k_indices(scores, k, size)
        return Codes(scores.gather(1, indices), indices)
    groups = latents // size
    grid = scores.view(tokens, size, groups)
    best = grid.amax(1).topk(k, sorted=False).indices
    candidates = grid.gather(2, best[:, None].expand(-1, size, -1)).flatten(1)
    values, places = candidates.topk(k, sorted=False)
    return Codes(values, places // k * groups + best.gather(1, places % k))


@cache
def _kernel_works(latents: int, k: int, size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the Triton kernel suits this shape, builds on this machine, and agrees with `topk`."""
    if latents not in _KERNEL_LATENTS or k.bit_count() != 1 or k < 2 or dtype.itemsize != 2:
        return False
    try:
        from pixelwall.sae.triton_topk import top_k_indices

        scores = torch.arange(2 * latents, device=device).tan().view(2, latents).to(dtype)
        found = scores.gather(1, top_k_indices(scores, k, size))
    except Exception as error:  # Triton is missing or old, or has no C compiler.
        warnings.warn(f"top-k runs without its Triton kernel: {error}", stacklevel=2)
        return False
    return torch.equal(found, scores.topk(k).values)


def encode(centred: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> Codes:
    """Codes of tokens [..., width], a chunk at a time so that tokens x latents is never held."""
    chunk = max(1, (_CHUNK_CPU if centred.device.type == "cpu" else _CHUNK_GPU) // len(weight))
    parts = [
        top_k(functional.linear(tokens, weight, bias), k)
        for tokens in centred.to(weight.dtype).reshape(-1, centred.shape[-1]).split(max(chunk, 256))
    ]
    values, indices = (torch.cat(column).view(*centred.shape[:-1], k) for column in zip(*parts, strict=True))
    return Codes(values.relu(), indices)


class TopKSae(nn.Module):
    """z = W_enc (h - b_dec) + b_enc, of which the k largest are kept. Ours have b_enc = 0, as in SAEgis."""

    def __init__(self, width: int, latents: int, k: int) -> None:
        super().__init__()
        if not 0 < k <= latents:
            raise UsageError(f"k must be between 1 and the number of latents ({latents}), not {k}")
        self.width, self.latents, self.k = width, latents, k
        self.encoder = nn.Linear(width, latents)
        nn.init.zeros_(self.encoder.bias)
        self.W_dec = nn.Parameter(functional.normalize(self.encoder.weight.detach(), dim=1))
        self.b_dec = nn.Parameter(torch.zeros(width))
        self.requires_grad_(False)

    @classmethod
    def from_state(cls, state: dict[str, Tensor], k: int) -> Self:
        """Takes these tensors as its own."""
        latents, width = state["encoder.weight"].shape
        with torch.device("meta"):
            sae = cls(width, latents, k)
        sae.load_state_dict(state, assign=True)
        return sae

    def encode(self, tokens: Tensor) -> Codes:
        return encode(tokens - self.b_dec, self.encoder.weight, self.encoder.bias, self.k)

    def decode(self, codes: Codes) -> Tensor:
        values, indices = (part.reshape(-1, self.k) for part in codes)
        summed = functional.embedding_bag(
            indices, self.W_dec, per_sample_weights=values.to(self.W_dec.dtype), mode="sum"
        )
        return summed.view(*codes.values.shape[:-1], self.width) + self.b_dec

    def forward(self, tokens: Tensor) -> Tensor:
        """The reconstruction of tokens [..., width]."""
        return self.decode(self.encode(tokens))

    def affine_rows(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Weight and bias that give these latents before top-k straight from a token."""
        weight = self.encoder.weight[features].float()
        return weight, self.encoder.bias[features] - weight @ self.b_dec.float()
