"""EigenShield's first phase: from clean images to the directions that count as causal."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from pixelwall.core.errors import UsageError
from pixelwall.detectors.eigenshield import EigenShield, EigenShieldConfig, Samples
from pixelwall.images.views import window_at
from pixelwall.models.adapter import Adapter
from pixelwall.repair.eigenshield import PATCH, patches_of
from pixelwall.spectral.rbns import RbnsConfig, held_out_divergence, nonconformity
from pixelwall.spectral.spectrum import Spectrum, centred, fit_spikes

MOST_IMAGES = 200
_WINDOW = 224
"""Patches come from a window of this side, at the picture's own scale, where a repair would meet them."""


def fit_shield(
    matrices: Sequence[Tensor], features: Tensor, samples: Samples, config: RbnsConfig
) -> EigenShield:
    """`matrices` holds each image's [samples, width], and `features` its pooled encoder feature.

    The directions are those of all images' samples together. A direction is an outlier if it is one there,
    and if the eigenvalue of the same rank is one in the median image, on whose scale the threshold is used.
    """
    config.check_size(len(matrices))
    freedom = max(1, sum(len(matrix) - 1 for matrix in matrices))
    scatter = sum((rows.T @ rows for rows in (centred(m.double()) for m in matrices)), torch.zeros(()))
    pooled = fit_spikes(scatter / freedom, freedom)
    most = min(len(pooled.directions), *(len(matrix) for matrix in matrices))
    if not most:
        raise UsageError(f"no direction stands out from the noise in these images' {samples}")
    directions, levels, conditions = pooled.directions[:most], [], []
    for matrix in matrices:
        spectrum = Spectrum.of(matrix[None])
        levels.append(spectrum.levels[0, :most].float())
        conditions.append((spectrum.directions(most)[0] * directions).sum(-1).abs())
    typical = torch.stack(levels).quantile(0.5, dim=0)
    count = max(1, int((typical > 1).sum()))  # A handful of tokens an image has no bulk to stand out from.
    divergence = held_out_divergence(torch.stack(conditions, 1)[:count], features, config)
    shield = EigenShield(EigenShieldConfig(samples=samples, outliers=count, width=directions.shape[1]))
    scores = nonconformity(divergence, config.quantile)
    shield.load_state_dict(
        {"directions": directions[:count], "levels": typical[:count], "nonconformity": scores}
    )
    return shield


@torch.no_grad()
def fit_eigenshield(
    adapter: Adapter,
    pictures: Iterable[Image],
    config: RbnsConfig | None = None,
    *,
    samples: Sequence[Samples] = ("patches", "tokens"),
    patch: int = PATCH,
) -> list[EigenShield]:
    """One shield for pixel patches and, if the model is a VLM, one for its image tokens."""
    config, is_vlm = config or RbnsConfig(), "projector" in adapter.layers
    layer = "projector" if is_vlm else f"vision.{adapter.family.depth('vision') - 1}"
    matrices: dict[Samples, list[Tensor]] = {kind: [] for kind in samples if is_vlm or kind == "patches"}
    features = []
    for picture in islice(pictures, MOST_IMAGES):
        tokens = adapter.activations([picture], [layer], max_views=1)[0][layer][0]
        features.append(tokens.float().mean(0))
        if "tokens" in matrices:
            matrices["tokens"].append(tokens)
        if "patches" in matrices:
            window = picture.crop(window_at(picture, picture.width / 2, picture.height / 2, _WINDOW))
            matrices["patches"].append(patches_of(pil_to_tensor(window)[None] / 255, patch)[0])
    config.check_size(len(features))
    pooled = torch.stack(features)
    return [fit_shield(found, pooled.to(found[0].device), kind, config) for kind, found in matrices.items()]
