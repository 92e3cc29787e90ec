"""Recovers planted spikes from simulated data, at the shapes that EigenShield meets and one more."""

import torch

from pixelwall.spectral.marchenko_pastur import Bulk
from pixelwall.spectral.spectrum import fit_spikes

SHAPES = ((784, 192), (64, 576), (500, 500))
STRENGTHS = (20.0, 8.0, 3.0, 0.5)
"""In units of the weakest spike that can be seen, so the last cannot."""
NOISE, TRIALS = 2.0, 20


def trial(samples: int, features: int, generator: torch.Generator) -> torch.Tensor:
    """Noise over the truth, outliers found, and each visible spike's eigenvalue over theory and overlap."""
    truth = Bulk(NOISE, features / samples)
    spikes = torch.tensor(STRENGTHS) * NOISE * truth.ratio**0.5
    planted = torch.linalg.qr(torch.randn(features, len(spikes), generator=generator)).Q.T
    data = torch.randn(samples, len(spikes), generator=generator) * spikes.sqrt() @ planted
    data += NOISE**0.5 * torch.randn(samples, features, generator=generator)
    model = fit_spikes(data.double().T.cov(), samples - 1)
    theory = torch.tensor([truth.outlier(float(spike)) for spike in spikes[:3]])
    overlaps = (model.directions[:3] @ planted[:3].T).square().sum(0)
    found = torch.tensor([model.bulk.noise / NOISE, len(model.directions)])
    return torch.cat([found, model.eigenvalues[:3] / theory, overlaps])


if __name__ == "__main__":
    seeded = torch.Generator().manual_seed(0)
    for rows, columns in SHAPES:
        noise, count, *rest = (
            torch.stack([trial(rows, columns, seeded) for _ in range(TRIALS)]).mean(0).tolist()
        )
        root = (columns / rows) ** 0.5
        expected = [(1 - 1 / strength**2) / (1 + root / strength) for strength in STRENGTHS[:3]]
        print(
            f"{rows} x {columns}: noise {noise:.3f} of the truth; {count:.2f} outliers for 3 visible spikes"
        )
        print("  eigenvalue over theory:", *(f"{value:.3f}" for value in rest[:3]))
        print(
            "  squared overlap:",
            *(f"{a:.2f} (theory {b:.2f})" for a, b in zip(rest[3:], expected, strict=True)),
        )
