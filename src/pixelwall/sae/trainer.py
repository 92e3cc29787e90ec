"""Trains one top-k SAE, a batch of tokens at a time.

Only the encoder's forward product is dense. The gradients are written out by hand, so that each
costs k rows a token, and no step waits for the device.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, distributed
from torch.nn import functional

from pixelwall.core.settings import Settings
from pixelwall.models.runtime import fast_dtype
from pixelwall.sae.topk import Codes, TopKSae, encode

_SMOOTHING = 0.9
"""Of the running sums behind the explained variance: about the last ten batches count."""
_ENCODER_RATE = 0.25
"""As a share of the decoder's. At the same rate, the encoder soon starves half of the latents."""
_REVIVED_SHARE = 1 / 64
"""The most latents revived in one step."""
_TYPICAL_ROWS = 256


class SaeConfig(Settings):
    latents: PositiveInt = 4096
    """The paper uses 32,768."""
    k: PositiveInt = 32
    """The paper uses 64."""
    steps: PositiveInt = 300
    """The length of the learning-rate schedule."""
    learning_rate: PositiveFloat | None = None
    """Adam's peak rate for the decoder. By default it is set from the width and the number of steps."""
    dead_after: PositiveInt | None = None
    """Tokens without firing that make a latent dead. By default, an average one fires 200 times in them."""
    revive: bool = True
    seed: int = 0

    @model_validator(mode="after")
    def _k_fits(self) -> Self:
        if self.k > self.latents:
            raise ValueError(f"k ({self.k}) is more than the number of latents ({self.latents})")
        return self


class SaeStats(NamedTuple):
    explained_variance: float
    """On the latest batches, each measured before it was trained on."""
    dead_share: float


class SaeTrainer:
    """Call `step` with shuffled tokens `config.steps` times, then `result`.

    Inside a `torch.distributed` group every process steps with a batch of its own, of the same
    size, and all keep the same weights.
    """

    def __init__(self, width: int, config: SaeConfig, device: torch.device | str = "cpu") -> None:
        self.config = config
        self.steps_done = 0
        self._device = torch.device(device)
        self._dtype = fast_dtype(self._device)
        self._processes = distributed.get_world_size() if distributed.is_initialized() else 1
        self._dead_after = config.dead_after or 200 * config.latents // config.k
        self._peak_rate = config.learning_rate or 0.11 / math.sqrt(width * max(1, config.steps / 300))

        directions = torch.randn(config.latents, width, generator=torch.Generator().manual_seed(config.seed))
        self._decoder = functional.normalize(directions, dim=1).to(device)
        self._encoder = self._decoder.clone()
        self._offset = self._decoder.new_zeros(width)
        self._weights = {"encoder": self._encoder, "decoder": self._decoder, "offset": self._offset}
        groups = [{"params": [self._encoder, self._offset]}, {"params": [self._decoder]}]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        # Tokens are trained on centred and scaled to unit length, so that one rate suits every layer.
        self._mean = self._decoder.new_zeros(width)
        self._scale = self._decoder.new_ones(())
        self._idle = torch.zeros(config.latents, dtype=torch.long, device=device)
        """Tokens since each latent fired."""
        self._age = self._idle.clone()
        """Tokens since each latent was revived."""
        self._sums = self._decoder.new_zeros(2)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> None:
        """One update on tokens [tokens, width]."""
        tokens = tokens.to(self._device, torch.float32, non_blocking=True)
        if self.steps_done == 0:
            self._start(tokens)
        centred = (tokens - self._mean).div_(self._scale).sub_(self._offset)
        codes = self._encode(centred)
        error, fired = self._backpropagate(centred, codes)
        for group, share in zip(self._optimiser.param_groups, (_ENCODER_RATE, 1), strict=True):
            group["lr"] = share * self._rate()
        self._optimiser.step()
        self._decoder.div_(self._decoder.norm(dim=1, keepdim=True))
        self.steps_done += 1

        batch = len(tokens) * self._processes
        self._age.add_(batch)
        self._idle.add_(batch).masked_fill_(fired > 0, 0)
        errors = error.square().sum(1)
        sums = torch.stack([errors.sum(), (centred - centred.mean(0)).square_().sum()])
        self._sums.mul_(_SMOOTHING).add_(self._average(sums))
        # Revived latents need time to settle, so the last fifth of the run leaves them be.
        if (
            self.config.revive
            and self._dead_after <= self.steps_done * batch < 0.8 * self.config.steps * batch
        ):
            self._revive(centred, codes, error, errors)

    def stats(self) -> SaeStats:
        dead = (self._idle >= self._dead_after).float().mean()
        return SaeStats(1 - float(self._sums[0] / self._sums[1]), float(dead))

    def result(self) -> TopKSae:
        """A copy of the SAE as it stands, in the units of the tokens given."""
        state = {
            "encoder.weight": self._encoder.clone(),
            "encoder.bias": self._encoder.new_zeros(self.config.latents),
            "W_dec": self._decoder.clone(),
            "b_dec": self._mean + self._scale * self._offset,
        }
        return TopKSae.from_state(state, self.config.k)

    def state_dict(self) -> dict[str, Tensor]:
        """Everything needed to go on as if never stopped."""
        moments = {
            f"{name}.{key}": value
            for name, weight in self._weights.items()
            for key, value in self._optimiser.state[weight].items()
        }
        return self._tensors() | moments | {"steps_done": torch.tensor(self.steps_done)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(state[name])
        for name, weight in self._weights.items():
            self._optimiser.state[weight] = {
                key: state[f"{name}.{key}"].to(self._device, copy=True)
                for key in ("step", "exp_avg", "exp_avg_sq")
            }
        self.steps_done = int(state["steps_done"])

    def _tensors(self) -> dict[str, Tensor]:
        return self._weights | {
            "mean": self._mean,
            "scale": self._scale,
            "idle": self._idle,
            "age": self._age,
            "sums": self._sums,
        }

    def _average(self, tensor: Tensor) -> Tensor:
        if self._processes > 1:
            distributed.all_reduce(tensor)
            tensor /= self._processes
        return tensor

    def _rate(self) -> float:
        """A short warm-up, a plateau, then a straight fall over the last 30%."""
        progress = (self.steps_done + 0.5) / self.config.steps
        return self._peak_rate * max(0.01, min(progress / 0.03, 1, (1 - progress) / 0.3))

    def _encode(self, centred: Tensor) -> Codes:
        values, indices = encode(centred, self._encoder.to(self._dtype), None, self.config.k)
        return Codes(values.float(), indices)

    def _decode(self, codes: Codes) -> Tensor:
        return functional.embedding_bag(
            codes.indices, self._decoder, per_sample_weights=codes.values, mode="sum"
        )

    def _start(self, tokens: Tensor) -> None:
        self._mean.copy_(self._average(tokens.mean(0)))
        centred = tokens - self._mean
        self._scale.copy_(self._average(centred.square().sum(1).mean()).sqrt().clamp_min(1e-12))
        # Tied rows overshoot or undershoot, depending on k and the width. Start at the best gain.
        guess = self._decode(self._encode(centred))
        overlap, energy = self._average(torch.stack([(guess * centred).sum(), guess.square().sum()]))
        self._encoder.mul_(overlap / energy.clamp_min(1e-30))

    def _backpropagate(self, centred: Tensor, codes: Codes) -> tuple[Tensor, Tensor]:
        """Sets the gradients of half the squared error. Returns the error and each latent's firing count."""
        with torch.enable_grad():
            values = codes.values.detach().requires_grad_()
            guess = self._decode(Codes(values, codes.indices))
        error = guess - centred
        active = (codes.values > 0).flatten()
        slopes = torch.autograd.grad(guess, values, error)[0].flatten() * active

        # Sorted by latent, each row's gradient is a weighted bag of the tokens that it fired on.
        latents, order = codes.indices.flatten().int().sort()
        starts = torch.searchsorted(latents, torch.arange(self.config.latents, device=self._device).int())
        owners = order // self.config.k

        def bags(rows: Tensor, weights: Tensor) -> Tensor:
            return functional.embedding_bag(
                owners, rows, starts, per_sample_weights=weights[order], mode="sum"
            )

        def totals(weights: Tensor) -> Tensor:
            return slopes.new_zeros(self.config.latents).index_add_(0, codes.indices.flatten(), weights)

        self._encoder.grad = self._average(bags(centred, slopes))
        self._decoder.grad = self._average(bags(error, codes.values.flatten()))
        self._offset.grad = self._average(error.sum(0) - totals(slopes) @ self._encoder)
        return error, self._average(totals(active.float()))

    def _revive(self, centred: Tensor, codes: Codes, error: Tensor, errors: Tensor) -> None:
        """Points a few dead latents at what some badly reconstructed tokens are missing.

        Each is made just strong enough to fire on its token. Any stronger, or many more at once, and
        they swamp the living latents and die again.
        """
        count = min(math.ceil(self.config.latents * _REVIVED_SHARE), len(centred))
        waited, latents = torch.minimum(self._idle, self._age).topk(count)
        random = torch.Generator(self._device).manual_seed(self.config.seed + self.steps_done)
        chosen = (errors / torch.empty_like(errors).exponential_(generator=random)).topk(count).indices
        missing = functional.normalize(-error[chosen], dim=1)
        gain = 1.2 * codes.values[chosen].amin(1) / (missing * centred[chosen]).sum(1).clamp_min(1e-6)
        # The first rows stand for all of them here and below, which saves passes over the weights.
        gain = gain.clamp_max(self._encoder[:_TYPICAL_ROWS].norm(dim=1).mean())
        fresh = torch.stack([gain[:, None] * missing, missing])
        if self._processes > 1:
            distributed.broadcast(fresh, 0)
        dead = (waited >= self._dead_after) & fresh[1].any(1)
        self._age[latents] *= ~dead
        for weight, rows in zip((self._encoder, self._decoder), fresh, strict=True):
            state = self._optimiser.state[weight]
            # A second moment near zero would make the first steps enormous.
            typical = state["exp_avg_sq"][:_TYPICAL_ROWS].mean(0)
            for tensor, new in ((weight, rows), (state["exp_avg"], 0.0), (state["exp_avg_sq"], typical)):
                tensor[latents] = torch.where(dead[:, None], new, tensor[latents])


def shuffled_batches(tokens: Tensor, size: int, count: int, seed: int) -> Iterator[Tensor]:
    """`count` batches of `size` rows, using every row once before any is used again."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.empty(0, dtype=torch.long, device=tokens.device)
    for _ in range(count):
        while len(order) < size:
            order = torch.cat([order, torch.randperm(len(tokens), generator=generator).to(tokens.device)])
        yield tokens[order[:size]]
        order = order[size:]
