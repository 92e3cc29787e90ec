"""EigenShield, fitted on the clean `fit` split."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from pixelwall.detectors import eigenshield
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.defences.repairs import on_every_image
from pixelwall.evaluation.lab import Lab
from pixelwall.fitting.eigenshield import fit_eigenshield
from pixelwall.models.adapter import Adapter
from pixelwall.models.editing import edited_tokens, projector_of
from pixelwall.models.loading import family_of
from pixelwall.models.surrogates import model_kind
from pixelwall.repair.eigenshield import PATCH, PatchShield, patches_of
from pixelwall.spectral.rbns import RbnsConfig


class EigenShield(DefenceSpec):
    model: str
    """Its features are what RbNS predicts, and its tokens what `samples = "tokens"` projects."""
    samples: eigenshield.Samples = "patches"
    patch: PositiveInt = PATCH
    gamma: float = Field(default=0.75, ge=0, le=1)
    basis: eigenshield.Basis = "own"

    def build(self, source: Source) -> Defence:
        shield = self.fitted(source.lab, source.data)
        if self.samples == "patches":
            return on_every_image(PatchShield(shield))
        return Defence(install=lambda model: edited_tokens(family_of(model), shield))

    def fitted(self, lab: Lab, data: str) -> eigenshield.EigenShield:
        def fit() -> eigenshield.EigenShield:
            adapter, pictures = self._adapter(lab), lab.data(data).clean("fit").pictures()
            if self.samples == "tokens":
                projector_of(adapter.family)
            config = RbnsConfig(seed=lab.config.seed)
            return fit_eigenshield(adapter, pictures, config, samples=[self.samples], patch=self.patch)[0]

        shield = lab.shared(("eigenshield", data, self.model, self.samples, self.patch), fit)
        return shield.with_settings(gamma=self.gamma, basis=self.basis).to(lab.device)

    @torch.no_grad()
    def matrices(self, lab: Lab, pixels: Tensor) -> Tensor:
        """What it projects: [batch, samples, width]."""
        if self.samples == "patches":
            return patches_of(pixels, self.patch)
        return self._adapter(lab).encoder("projector")(pixels).float()

    def _adapter(self, lab: Lab) -> Adapter:
        return lab.vlm(self.model).adapter if model_kind(self.model) == "vlm" else lab.adapter(self.model)
