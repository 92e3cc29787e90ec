"""The methods behind `fit --method`. To add one, add a row to `METHODS`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from PIL.Image import Image

from pixelwall.core.errors import UsageError
from pixelwall.detectors.part import Part, Scorer
from pixelwall.fitting import published
from pixelwall.fitting.eigenshield import fit_eigenshield
from pixelwall.fitting.evidence import Evidence
from pixelwall.fitting.options import FitOptions
from pixelwall.fitting.refined import fit_refined
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention import PROBE_PREFIX
from pixelwall.spectral.rbns import RbnsConfig


@dataclass(frozen=True, kw_only=True)
class Method:
    fit: Callable[[Evidence, Sequence[str], FitOptions], Scorer]
    """Needs only cached activations of the layers given, never the model."""
    layers: Callable[[Adapter], tuple[str, ...]]
    """The layers read unless others are named."""
    needs_attacks: bool = True
    wants_look_alikes: bool = False
    """Whether noisy and sharpened copies join the clean images, and textured copies join both classes."""
    least_threshold: float | None = None
    """A floor for the calibrated threshold, which very plain clean images would set far too low."""
    reads_attention: bool = False
    """Whether its layers are `probe:` questions."""
    repairs: Callable[[Adapter, Iterable[Image], FitOptions], Sequence[Part]] = lambda *_: ()
    """Further parts to save, fitted on clean pictures."""


def paper_layers(adapter: Adapter) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*early_layers(adapter), *last_layer(adapter))))


def last_layer(adapter: Adapter) -> tuple[str, ...]:
    """The projector, or the last block's MLP in a model without one."""
    last_block = adapter.family.depth("vision") - 1
    return ("projector" if "projector" in adapter.layers else f"vision.{last_block}.mlp",)


def early_layers(adapter: Adapter) -> tuple[str, ...]:
    """The paper's MLP outputs of blocks 0 and 10 of 32, scaled to this tower's depth."""
    middle = round(adapter.family.depth("vision") * 10 / 32)
    return tuple(dict.fromkeys(("vision.0.mlp", f"vision.{middle}.mlp")))


METHODS: dict[str, Method] = {
    "refined": Method(fit=fit_refined, layers=early_layers, wants_look_alikes=True, least_threshold=0),
    "saegis": Method(fit=published.fit_count, layers=paper_layers),
    "saegis-before-topk": Method(fit=published.fit_count_before_top_k, layers=paper_layers),
    "dense": Method(fit=published.fit_dense, layers=last_layer),
    "dense-ensemble": Method(fit=published.fit_dense, layers=paper_layers),
    "reconstruction": Method(fit=published.fit_reconstruction, layers=paper_layers, needs_attacks=False),
    "pip": Method(
        fit=published.fit_pip, layers=lambda _: (f"{PROBE_PREFIX}Is there a clock?",), reads_attention=True
    ),
    "eigenshield": Method(
        fit=fit_refined,
        layers=early_layers,
        wants_look_alikes=True,
        least_threshold=0,
        repairs=lambda adapter, clean, options: fit_eigenshield(
            adapter, clean, RbnsConfig(seed=options.seed)
        ),
    ),
}


GATING = "attention-gating"
"""The one method that trains on the model itself, and so is not a `Method`."""


def find_method(name: str) -> Method:
    if name == GATING:
        raise UsageError(f"{GATING} cannot be fitted on activations; use the kinds cls-detector and gates")
    if name not in METHODS:
        raise UsageError(f"there is no method {name!r}; choose from {', '.join([*METHODS, GATING])}")
    return METHODS[name]
