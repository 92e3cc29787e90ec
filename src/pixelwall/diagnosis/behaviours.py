"""Names what an attack does by comparing attention with that on the clean picture.

The paper names its clusters by eye. Here a name has to be earned against what harmless noise does.
"""

import torch
from torch import Tensor

from pixelwall.detectors.diagnoser import BehaviourName, Disruption

DESCRIPTIONS: dict[BehaviourName, str] = {
    "shifting": "attention is drawn to other or fewer parts of the picture",
    "attenuation": "attention is spread thin",
    "clean-like": "attention changes no more than it does under noise",
}
_HARMLESS_QUANTILE = 0.95


def disruptions(attention: Tensor, clean: Tensor) -> Tensor:
    """Shift and flattening [batch, 2], from two sets of maps [batch, heads, rows, columns]."""
    ours, theirs = (maps.float().mean(1).flatten(1) for maps in (attention, clean))
    ours, theirs = (maps / maps.sum(1, keepdim=True).clamp_min(1e-12) for maps in (ours, theirs))
    moved = (ours - theirs).abs().sum(1) / 2
    # Flattening alone moves attention too, but keeps the patches in order, so sorting measures its part.
    reshaped = (ours.sort().values - theirs.sort().values).abs().sum(1) / 2
    flattening = torch.special.entr(ours).sum(1) - torch.special.entr(theirs).sum(1)
    return torch.stack([moved - reshaped, flattening], 1)


def summarised(measures: Tensor, quantile: float = 0.5) -> Disruption:
    shift, flattening = measures.quantile(quantile, dim=0).tolist()
    return Disruption(shift=shift, flattening=flattening)


def harmless_level(under_noise: Tensor) -> Disruption:
    return summarised(under_noise.abs(), _HARMLESS_QUANTILE)


def name_of(disruption: Disruption, harmless: Disruption) -> BehaviourName:
    """Whichever measure is further past its harmless level. Attention that gathers counts as shifting."""
    shift = disruption.shift / max(harmless.shift, 1e-6)
    flattening = disruption.flattening / max(harmless.flattening, 1e-6)
    if max(shift, abs(flattening)) <= 1:
        return "clean-like"
    return "shifting" if shift >= flattening else "attenuation"
