"""How a defence joins an evaluation: subclass `DefenceSpec`, and name the class in `KINDS`."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from pixelwall.core.settings import Settings
from pixelwall.evaluation.samples import Images

if TYPE_CHECKING:
    from pixelwall.evaluation.lab import Lab

KINDS = {
    "firewall": "pixelwall.evaluation.defences.firewall:SavedDetector",
    "fitted": "pixelwall.evaluation.defences.fitted:Fitted",
    "loop": "pixelwall.evaluation.defences.loop:Loop",
    "repairer": "pixelwall.evaluation.defences.repairs:RepairAction",
    "purifier": "pixelwall.evaluation.defences.repairs:Purifier",
    "blur": "pixelwall.evaluation.defences.repairs:Blur",
    "jpeg": "pixelwall.evaluation.defences.repairs:Jpeg",
    "diffpure": "pixelwall.evaluation.defences.repairs:DiffPure",
    "eigenshield": "pixelwall.evaluation.defences.eigenshield:EigenShield",
    "cls-detector": "pixelwall.evaluation.defences.gating:ClsDetector",
    "gates": "pixelwall.evaluation.defences.gating:Gates",
    "fine-tuned": "pixelwall.evaluation.defences.gating:FineTuned",
    "shift": "pixelwall.evaluation.defences.gating:Shift",
    "uniguard": "pixelwall.evaluation.defences.vlm_guards:UniGuard",
    "projector-training": "pixelwall.evaluation.defences.vlm_guards:ProjectorTraining",
    "cider": "pixelwall.evaluation.defences.vlm_guards:Cider",
}
"""A config's `kind`, and the class that reads the rest of its table. A config may also name its own class."""

OnPixels = Callable[[Tensor], Tensor]
"""Takes [B,3,H,W] in [0,1], on the evaluation's device."""


@dataclass(frozen=True, kw_only=True)
class Defence:
    """A detector, a repair, or both.

    A detector alone blocks what it flags, and a repair alone treats every image. With both, only flagged
    images are repaired, and one that is still flagged after `purify` is blocked.
    """

    score: OnPixels | None = None
    """[B]: higher is more suspect."""
    threshold: float | None = None
    """Flag scores above this. By default it is set on the `calibrate` split, at the config's `fpr`."""
    least_threshold: float | None = None
    """A floor for the threshold that the `calibrate` split gives."""
    fpr: float | None = None
    """The false-alarm rate that `threshold` was set for."""
    soft_score: OnPixels | None = None
    """`score` with a gradient, or a smooth stand-in on its scale. Adaptive attacks need it."""
    quick_score: OnPixels | None = None
    """Replaces a slow `score` inside an attack's loop. Finished images are always judged by `score`."""
    score_images: Callable[[Images], Tensor] | None = None
    """Replaces `score` on whole image sets, for a detector that reads cached activations."""
    features: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The latents selected in each SAE, by a name that is equal only for the same SAE."""

    purify: OnPixels | None = None
    """Repaired images of the same shape. The model gets them rounded to 8 bits."""
    differentiable: bool = False
    """Whether adaptive attacks differentiate `purify`, or cross it by BPDA."""
    install: Callable[[nn.Module], AbstractContextManager[object]] | None = None
    """An in-process repair: within the context it acts on this timm or transformers model, in any dtype."""
    rewrite: Callable[[str], str] | None = None
    """A text guard: what the VLM is asked in place of the prompt."""

    @property
    def repairs(self) -> bool:
        return any((self.purify, self.install, self.rewrite))


@dataclass(frozen=True)
class Source:
    """What a defence may learn from. It never holds a test picture."""

    lab: Lab
    data: str
    attacks: tuple[str, ...]
    folder: Path
    """Private to these settings and this data. Keep fitted weights here, and a rerun can skip the fitting."""
    defaults: Mapping[str, Any]
    """What the study lends to attacks, such as its model."""

    @property
    def device(self) -> torch.device:
        return self.lab.device

    def clean(self) -> Images:
        return self.lab.data(self.data).clean("fit")

    def attacked(self) -> dict[str, Images]:
        """By attack. Each sample knows its `twin` and `label`."""
        return {name: self.lab.attacked(self.data, name, "fit", self.defaults) for name in self.attacks}


class DefenceSpec(Settings):
    """The settings in a `[defences.NAME]` table, and how to make the defence from them."""

    learns: ClassVar[bool] = True
    """False if `build` reads no images, so that all studies can share its results."""
    uses_shipped_weights: ClassVar[bool] = True
    """False if its results stay valid when the package's own weights are rebuilt."""

    @abstractmethod
    def build(self, source: Source) -> Defence:
        """Called only when a result is missing from the cache."""

    def uses(self) -> tuple[str, ...]:
        """The other defences of the config that this one is made from."""
        return ()

    def reads(self) -> tuple[str, ...]:
        """The data sets, besides its source, whose `fit` split it learns from."""
        return ()
