"""What EigenShield sees: the spectra of clean, attacked and filtered images, and each direction's RbNS."""

import numpy as np
import torch
from matplotlib import figure, ticker
from pydantic import Field
from torch import Tensor

from pixelwall.attacks.jailbreak import CANARY, DEFAULT_PROMPT
from pixelwall.core.errors import UsageError
from pixelwall.detectors.eigenshield import EigenShield
from pixelwall.evaluation import figures
from pixelwall.evaluation.defences import eigenshield
from pixelwall.evaluation.findings import Cell, Estimate, Figure, Findings, Table
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.studies.base import CLEAN, DefenceStudy, Names
from pixelwall.models.surrogates import model_kind
from pixelwall.spectral.spectrum import Spectrum

_GAMMAS = np.linspace(0.05, 1, 20)
_FLOOR = 1e-3
"""Of the edge. What a projection removes would otherwise run off a logarithmic axis."""


class Spectra(DefenceStudy):
    data: Names = Field(min_length=1, max_length=1)

    def check(self, lab: Lab) -> None:
        super().check(lab)
        if not self._shields(lab) or len(self._shields(lab)) < len(self.variants(lab)):
            raise UsageError("a spectrum study takes one or more defences, all of the kind `eigenshield`")

    def run(self, lab: Lab) -> Findings:
        data = self.data[0]
        rows: list[dict[str, Cell]] = []
        drawn = []
        for name, spec in self._shields(lab).items():
            shield, defaults = spec.fitted(lab, data), {"seed": lab.config.seed, "models": (spec.model,)}
            if model_kind(spec.model) == "vlm":  # As a jailbreak study names them, so that they share images.
                defaults |= {"texts": (CANARY,), "prompts": (DEFAULT_PROMPT,)}
            sets = {CLEAN: lab.data(data).clean("test")}
            sets |= {attack: lab.attacked(data, attack, "test", defaults) for attack in self.attacks}
            eigenvalues = {}
            for label, images in sets.items():
                batches = images.batches(max(1, lab.batch_size // 2))
                matrices = torch.cat([spec.matrices(lab, batch.pixels().to(lab.device)) for batch in batches])
                before, after = Spectrum.of(matrices), Spectrum.of(shield(matrices))
                floor = _FLOOR * before.edges
                eigenvalues[label] = before.eigenvalues.maximum(floor)
                eigenvalues[f"{label}, filtered"] = after.eigenvalues.maximum(floor)
                kept = after.eigenvalues.sum(1) / before.eigenvalues.sum(1).clamp_min(1e-30)
                rows.append(
                    {
                        "Defence": name,
                        "Images": label,
                        "Causal directions": f"{int(shield.causal.sum())} of {shield.config.outliers}",
                        "Threshold over the edge": Estimate(shield.threshold, percent=False),
                        "Eigenvalues above it": Estimate.of_mean(
                            (before.levels > shield.threshold).sum(1).tolist()
                        ),
                        "Variance kept": Estimate.of_mean(kept.tolist()),
                    }
                )
            drawn.append(_plots(name, shield, eigenvalues))
        return Findings(tables=[Table("What the projection keeps", rows)], figures=drawn)

    def _shields(self, lab: Lab) -> dict[str, eigenshield.EigenShield]:
        return {
            name: spec
            for name, spec in self.variants(lab).items()
            if isinstance(spec, eigenshield.EigenShield)
        }


def _plots(name: str, shield: EigenShield, eigenvalues: dict[str, Tensor]) -> Figure:
    titles = (
        "Median spectrum",
        f"Each image: {list(eigenvalues)[-1]}",
        "RbNS of each outlier",
        "Threshold by gamma",
    )
    levels, scores, causal = (
        each.cpu().numpy() for each in (shield.levels, shield.nonconformity, shield.causal)
    )
    with figures.style():
        canvas = figure.Figure(layout="constrained")
        spectra, each_image, rbns, sweep = figures.panel_grid(canvas, titles)
        for index, (label, values) in enumerate(eigenvalues.items()):
            spectra.semilogy(
                values.median(0).values.numpy(),
                "--" if index % 2 else "-",
                color=f"C{index // 2}",
                label=label,
            )
        spectra.set(xlabel="rank", ylabel="eigenvalue")
        shown = each_image.imshow(
            values.clamp_min(1e-12).log10().numpy(), aspect="auto", interpolation="none"
        )
        canvas.colorbar(shown, label="log10 eigenvalue")
        each_image.set(xlabel="rank", ylabel="image")
        for chosen, colour, label in ((causal, "tab:blue", "causal"), (~causal, "tab:red", "correlational")):
            rbns.semilogx(levels[chosen], scores[chosen], ".", color=colour, label=label)
        rbns.axvline(shield.threshold, color="black", linestyle="--", linewidth=0.8)
        rbns.set(xlabel="eigenvalue over the edge", ylabel="nonconformity")
        # Reports draw text as it is, and the default labels of a logarithmic axis are TeX.
        for axis in (spectra.yaxis, rbns.xaxis):
            axis.set_major_formatter(ticker.LogFormatter())
            axis.set_minor_formatter(ticker.LogFormatter())
        each_image.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        sweep.plot(_GAMMAS, [shield.with_settings(gamma=gamma).threshold for gamma in _GAMMAS], color="black")
        sweep.set(xlabel="gamma", ylabel="threshold over the edge")
        return figures.finished(f"{name}. The dashed upright line is the threshold.", canvas)
