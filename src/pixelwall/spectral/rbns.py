"""The Robustness-based Nonconformity Score: how evenly, across folds, a direction predicts the features."""

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.spectral.spectrum import centred

_DRAWS = 8
_LEAST_SPREAD = 0.05
"""Of a feature within a fold. Two near-equal pictures would otherwise make the divergence explode."""


class RbnsConfig(Settings):
    folds: int = Field(default=10, ge=2)
    quantile: float = Field(default=0.1, ge=0, lt=0.5)
    """Both are the paper's. It gives no sizes for its VAEs."""
    components: PositiveInt = 16
    """The features are reduced to this many principal components."""
    hidden: PositiveInt = 16
    latents: PositiveInt = 4
    steps: PositiveInt = 120
    learning_rate: PositiveFloat = 0.02
    seed: int = 0

    def check_size(self, images: int) -> None:
        if images < 2 * self.folds:
            raise UsageError(f"EigenShield's {self.folds} folds need {2 * self.folds} images, not {images}")


class _Layers(nn.Module):
    """One small MLP for each direction and fold, all run as one batched product."""

    def __init__(self, copies: int, sizes: tuple[int, int, int], generator: torch.Generator) -> None:
        super().__init__()
        # Every copy starts alike, so that they differ only by their data.
        self.weights = nn.ParameterList(
            (torch.randn(before, after, generator=generator) / before**0.5).repeat(copies, 1, 1)
            for before, after in (sizes[:2], sizes[1:])
        )
        self.biases = nn.ParameterList(torch.zeros(copies, 1, size) for size in sizes[1:])

    def forward(self, *parts: Tensor) -> Tensor:
        hidden = torch.baddbmm(self.biases[0], torch.cat(parts, -1), self.weights[0]).relu()
        return torch.baddbmm(self.biases[1], hidden, self.weights[1])


class _ConditionalVaes(nn.Module):
    def __init__(self, copies: int, width: int, config: RbnsConfig, generator: torch.Generator) -> None:
        super().__init__()
        self.latents, self.generator = config.latents, generator
        self.encoder = _Layers(copies, (width + 1, config.hidden, 2 * config.latents), generator)
        self.decoder = _Layers(copies, (config.latents + 1, config.hidden, width), generator)
        self.log_variance = nn.Parameter(torch.zeros(copies, 1, width))

    def loss(self, features: Tensor, conditions: Tensor) -> Tensor:
        """The negative evidence lower bound [copies, images], less a constant."""
        mean, log_variance = self.encoder(features, conditions).chunk(2, -1)
        latent = mean + (log_variance / 2).exp() * self._noise(conditions)
        error = (self.decoder(latent, conditions) - features).square() * (-self.log_variance).exp()
        from_prior = mean.square() + log_variance.exp() - log_variance
        return ((error + self.log_variance).sum(-1) + from_prior.sum(-1)) / 2

    def generate(self, conditions: Tensor) -> Tensor:
        """The decoder's means for latents from the prior: it is told nothing but the condition."""
        return self.decoder(self._noise(conditions).expand(len(conditions), -1, -1), conditions)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape[1], self.latents, generator=self.generator).to(like.device)


def held_out_divergence(conditions: Tensor, features: Tensor, config: RbnsConfig) -> Tensor:
    """Perf [directions, folds]: the KL from a fold's features to those that a VAE makes of its conditions.

    `conditions` is [directions, images] and `features` is [images, width]. Both distributions are taken as
    diagonal Gaussians.
    """
    config.check_size(len(features))
    directions, images = conditions.shape
    generator = torch.Generator().manual_seed(config.seed)
    fold_of = torch.randperm(images, generator=generator) % config.folds
    held_out = (fold_of == torch.arange(config.folds)[:, None]).repeat(directions, 1).to(features.device)
    given = _standardised(conditions.T).T.repeat_interleave(config.folds, 0)[..., None]
    components = torch.linalg.svd(centred(features.float()), full_matrices=False).U
    targets = _standardised(components[:, : min(config.components, images - 1)]).expand(len(given), -1, -1)

    vaes = _ConditionalVaes(len(given), targets.shape[-1], config, generator).to(features.device)
    optimiser = torch.optim.Adam(vaes.parameters(), config.learning_rate)
    with torch.enable_grad():
        for _ in range(config.steps):
            optimiser.zero_grad()
            (vaes.loss(targets, given) * ~held_out).mean(1).sum().backward()
            optimiser.step()

    with torch.no_grad():
        made = torch.cat([vaes.generate(given) for _ in range(_DRAWS)], 1)
        real = _gaussian(targets, held_out, _LEAST_SPREAD**2)
        modelled = _gaussian(made, held_out.repeat(1, _DRAWS), vaes.log_variance[:, 0].exp())
        return kl_divergence(real, modelled).sum(-1).view(directions, config.folds)


def nonconformity(divergence: Tensor, quantile: float) -> Tensor:
    """alpha = exp(rho); rho is the median over folds less a low quantile (Eq. 3). Lower is more causal."""
    return (divergence.quantile(0.5, dim=-1) - divergence.quantile(quantile, dim=-1)).exp()


def causal(scores: Tensor, gamma: float) -> Tensor:
    """Which directions have a nonconformity of at most the `gamma` quantile."""
    return scores <= scores.quantile(gamma)


def _standardised(columns: Tensor) -> Tensor:
    return centred(columns) / columns.std(0).clamp_min(1e-6)


def _gaussian(values: Tensor, chosen: Tensor, added_variance: Tensor | float) -> Normal:
    weights = (chosen / chosen.sum(1, keepdim=True))[..., None]
    mean = (weights * values).sum(1)
    return Normal(mean, ((weights * (values - mean[:, None]).square()).sum(1) + added_variance).sqrt())
