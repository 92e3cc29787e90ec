"""Says what a flagged image does to a vision transformer's attention."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from pixelwall.core.verdict import Verdict
from pixelwall.detectors.diagnoser import BehaviourName, Disruption
from pixelwall.detectors.gates import Gates
from pixelwall.diagnosis.behaviours import disruptions, harmless_level, name_of, summarised
from pixelwall.firewall.model_views import ModelViews
from pixelwall.firewall.repairer import Repairer
from pixelwall.firewall.standalone import Firewall
from pixelwall.images.limits import DEFAULT_LIMITS, Limits
from pixelwall.images.load import ImageSource
from pixelwall.models.adapter import Adapter
from pixelwall.models.families import Inputs
from pixelwall.models.loading import load_model
from pixelwall.models.preprocessing import mean_and_std, squeezed
from pixelwall.models.runtime import pick_device
from pixelwall.models.vit import inspect, is_plain_vit, last_block, middle_block
from pixelwall.repair.dither import Dithered
from pixelwall.repair.purifier import Purifier

STAND_IN = "facebook/dinov2-small"
"""Shown when the detector's own model is not a plain ViT."""
FINDINGS = ("behaviour", "basis", "shift", "flattening", "model")
"""What a `diagnose --json` line adds to a verdict."""
_WHOLE_PICTURE = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
_NOISE_DRAWS = 6


class Finding(NamedTuple):
    behaviour: BehaviourName
    basis: Literal["diagnoser", "twin"]
    disruption: Disruption
    """From a diagnoser, the medians of the image's cluster; else measured against the twin."""
    mended: Tensor
    """The last block's attention [rows, columns] with the gates on, or on the twin."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    verdict: Verdict
    model: str
    """Whose attention this is."""
    view: Image
    """The picture as that model sees it."""
    overall: Tensor
    """The class token's attention [rows, columns] in the last block, averaged over heads."""
    block: int
    heads: Tensor
    """Its attention [heads, rows, columns] in `block`, counted from zero."""
    finding: Finding | None = None
    """None if the image is not flagged, or if its repaired copy still is."""

    def as_dict(self) -> dict[str, Any]:
        """The fields of a `diagnose --json` line, less the paths."""
        found = self.finding._asdict() | dict(self.finding.disruption) if self.finding else {}
        found["model"] = self.model
        return self.verdict.as_dict() | {name: found.get(name) for name in FINDINGS}

    def figure(self) -> Image:
        from pixelwall.diagnosis.figure import attention_figure  # matplotlib is slow to import.

        overall, title = {"Attention in the last block": self.overall}, str(self.verdict.verdict)
        if found := self.finding:
            overall["With the gates on" if found.basis == "diagnoser" else "After repair"] = found.mended
            title += f": {found.behaviour}"
        heads_title = f"Each head of block {self.block + 1}"
        return attention_figure(f"{title}\n{self.model}", self.view, overall, heads_title, self.heads)


class Diagnostician:
    """A detector from `fit --method attention-gating` names behaviours with its own diagnoser.

    With any other, the image's attention is compared with that on its repaired copy.

    >>> Diagnostician(Firewall.load()).diagnose("photo.jpg").finding  # doctest: +SKIP
    """

    def __init__(self, firewall: Firewall, *, device: str | torch.device | None = None) -> None:
        self.firewall, engine = firewall, firewall.engine
        self.adapter: Adapter
        if isinstance(engine, ModelViews) and is_plain_vit(engine.adapter.family):
            self.adapter = engine.adapter
        else:
            self.adapter = load_model(STAND_IN, preprocessing=_WHOLE_PICTURE, device=pick_device(device))
        found = (part for part in firewall.detector.parts if isinstance(part, Gates))
        self.gates = next((copy.deepcopy(part).to(self.adapter.device) for part in found), None)
        self.block = self.gates.config.diagnoser.block if self.gates else middle_block(self.adapter.family)
        self.last = last_block(self.adapter.family)

    @torch.no_grad()
    def diagnose(self, image: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> Diagnosis:
        """Of the frame that scores highest. Raises `ImageError` if the image cannot be read in full."""
        verdict, picture = self.firewall.worst_reading(image, limits=limits)
        inputs = self.adapter.inputs([squeezed(picture)])
        seen = inspect(self.adapter, inputs, [self.block, self.last])
        mean, std = mean_and_std(self.adapter.preprocessing)
        diagnosis = Diagnosis(
            verdict=verdict,
            model=self.adapter.name,
            view=to_pil_image((inputs["pixel_values"][0].float().cpu() * std + mean).clamp(0, 1)),
            overall=seen.attention[self.last][0].mean(0).cpu(),
            block=self.block,
            heads=seen.attention[self.block][0].cpu(),
        )
        if verdict.allowed:
            return diagnosis
        if self.gates is not None:
            return replace(diagnosis, finding=self._diagnosed(self.gates, inputs, seen.summaries[self.block]))
        repaired = self._repairer.mend(picture, verdict, limits=limits).picture
        return diagnosis if repaired is None else replace(diagnosis, finding=self.compare(picture, repaired))

    @torch.no_grad()
    def compare(self, picture: Image, twin: Image) -> Finding:
        """What `picture` does to attention that its clean or repaired `twin` does not.

        The harmless level is what their difference does once each of its values has a random sign.
        """
        ours, theirs = self.adapter.inputs([squeezed(picture), squeezed(twin)])["pixel_values"].split(1)
        signs = torch.randint(2, (_NOISE_DRAWS, *ours.shape[1:]), generator=torch.Generator().manual_seed(0))
        batch = torch.cat([theirs, ours, theirs + (ours - theirs) * (2 * signs - 1).to(ours)])
        maps = inspect(self.adapter, {"pixel_values": batch}, [self.last]).attention[self.last]
        measures = disruptions(maps[1:], maps[:1])
        measured = summarised(measures[:1])
        return Finding(
            name_of(measured, harmless_level(measures[1:])), "twin", measured, maps[0].mean(0).cpu()
        )

    def _diagnosed(self, gates: Gates, inputs: Inputs, class_token: Tensor) -> Finding:
        index = gates.diagnoser(class_token)
        behaviour = gates.config.diagnoser.behaviours[int(index)]
        gated = inspect(
            self.adapter, inputs, [self.last], gates.edit(gates.routes(index)), gates.config.blocks
        )
        return Finding(
            behaviour.name, "diagnoser", behaviour.typical, gated.attention[self.last][0].mean(0).cpu()
        )

    @cached_property
    def _repairer(self) -> Repairer:
        """Attention maps are compared patch by patch, so the twin must not be bent."""
        device = self.adapter.device
        return Repairer(self.firewall, Dithered(Purifier.load(device=device), bend=False), device=device)
