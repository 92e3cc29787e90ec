import math

import pytest
import torch

from pixelwall.spectral.marchenko_pastur import Bulk, estimate_bulk
from pixelwall.spectral.spectrum import Spectrum, centred, fit_spikes


def spiked(count, width, spikes, noise=1.0, seed=0):
    """Samples with these variances planted along random directions, and the directions."""
    generator = torch.Generator().manual_seed(seed)
    directions = torch.linalg.qr(torch.randn(width, len(spikes), generator=generator)).Q.T
    weights = torch.linalg.qr(centred(torch.randn(count, len(spikes), generator=generator))).Q
    signal = weights * (count * torch.tensor(spikes)).sqrt() @ directions
    return signal + noise**0.5 * torch.randn(count, width, generator=generator), directions


@pytest.mark.parametrize(("count", "width"), [(1600, 200), (300, 300), (150, 600)])
def test_planted_spikes_are_recovered(count, width):
    noise, spikes = 2.5, [100.0, 50.0, 25.0]
    samples, directions = spiked(count, width, spikes, noise)
    model = fit_spikes(samples.double().T.cov(), count - 1)
    assert model.bulk.noise == pytest.approx(noise, rel=0.04)
    assert len(model.directions) in (3, 4)  # The largest of the noise may just clear the edge.
    assert model.spikes[:3].tolist() == pytest.approx(spikes, rel=0.1)
    truth = Bulk(noise, width / count)
    assert model.eigenvalues[:3].tolist() == pytest.approx([*map(truth.outlier, spikes)], rel=0.1)
    for found, planted, spike in zip(model.directions, directions, spikes, strict=False):
        strength = spike / noise
        overlap = (1 - truth.ratio / strength**2) / (1 + truth.ratio / strength)
        assert float(found @ planted) ** 2 == pytest.approx(overlap, abs=0.06)


@pytest.mark.parametrize(("share", "stands_out"), [(0.4, False), (2.5, True)])
def test_a_spike_stands_out_only_past_the_root_of_the_ratio(share, stands_out):
    samples, directions = spiked(1600, 400, [share * math.sqrt(0.25)])
    spectrum = Spectrum.of(samples[None])
    assert (float(spectrum.levels[0, 0]) > 1.04) == stands_out
    assert (float(spectrum.directions(1)[0, 0] @ directions[0]) ** 2 > 0.4) == stands_out
    assert float(spectrum.eigenvalues[0, 0]) == pytest.approx(Bulk(1, 0.25).outlier(share / 2), rel=0.04)


def test_features_that_repeat_do_not_hide_the_noise():
    grey = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0)).repeat(1, 3).double()
    bulk = estimate_bulk(torch.linalg.eigvalsh(grey.T.cov()), 999, 192)
    assert (bulk.noise, bulk.ratio) == pytest.approx((3, 64 / 999), rel=0.03)


@pytest.mark.parametrize("shape", [(200, 48), (24, 96)])
def test_projection_equals_a_truncated_svd(shape):
    samples = spiked(*shape, [400.0, 200.0, 100.0])[0] + 5
    left, values, right = torch.linalg.svd(centred(samples), full_matrices=False)
    spectrum = Spectrum.of(samples[None])
    expected = samples.mean(0) + left[:, :3] * values[:3] @ right[:3]
    torch.testing.assert_close(spectrum.projected(2)[0], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close((spectrum.directions(3)[0] * right[:3]).sum(1).abs(), torch.ones(3))
    torch.testing.assert_close(
        Spectrum.of(7 * samples[None]).levels[0, :20], spectrum.levels[0, :20], atol=0, rtol=1e-4
    )


@pytest.mark.parametrize("samples", [torch.ones(2, 5, 8), torch.rand(1, 1, 8), torch.zeros(1, 9, 3)])
def test_matrices_without_variance_are_kept(samples):
    assert torch.equal(Spectrum.of(samples).projected(1), samples)
