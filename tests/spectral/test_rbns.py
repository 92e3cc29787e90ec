import math

import pytest
import torch

from pixelwall import UsageError
from pixelwall.fitting.eigenshield import fit_shield
from pixelwall.spectral.rbns import RbnsConfig, causal, held_out_divergence, nonconformity
from tests.spectral.test_spikes import spiked

QUICK = RbnsConfig(steps=60, components=2)


def test_a_condition_that_predicts_the_features_has_the_lowest_divergence():
    generator = torch.Generator().manual_seed(0)
    conditions = torch.rand(4, 80, generator=generator)
    features = torch.stack([conditions[2], (conditions[2] - 0.5).abs()], 1)
    divergence = held_out_divergence(conditions, features, RbnsConfig(components=2, steps=250))
    assert divergence.shape == (4, 10)
    assert divergence.mean(1).argmin() == 2
    assert nonconformity(divergence, 0.1).argmin() == 2


def test_directions_trained_together_score_as_they_do_alone():
    generator = torch.Generator().manual_seed(1)
    conditions, features = torch.rand(3, 30, generator=generator), torch.randn(30, 5, generator=generator)
    alone = torch.cat([held_out_divergence(one[None], features, QUICK) for one in conditions])
    torch.testing.assert_close(held_out_divergence(conditions, features, QUICK), alone, atol=0.02, rtol=0.02)


def test_scores_and_threshold_follow_the_paper():
    assert nonconformity(torch.arange(10.0)[None], 0.1).item() == pytest.approx(math.exp(4.5 - 0.9))
    assert causal(torch.tensor([5.0, 1, 4, 2, 3]), 0.75).tolist() == [False, True, True, True, True]


def test_a_fitted_shield_finds_the_planted_subspace_and_removes_noise():
    samples, directions = spiked(30 * 64, 96, [90.0, 60.0, 40.0, 25.0])
    matrices = list(samples.view(30, 64, 96))
    shield = fit_shield(matrices, torch.stack([each.mean(0) for each in matrices]), "tokens", QUICK)
    assert shield.config.outliers == 4
    assert (shield.directions * directions).sum(1).abs().min() > 0.97
    assert shield.causal.sum() == 3
    assert shield.threshold == shield.levels[shield.causal].min()
    signal = matrices[0] @ directions.T @ directions
    for basis in ("own", "fitted"):
        kept = shield.with_settings(gamma=1, basis=basis)(matrices[0][None])[0]
        assert (kept - kept @ directions.T @ directions).norm() < 0.35 * (matrices[0] - signal).norm()
        assert torch.cosine_similarity(kept.flatten(), signal.flatten(), 0) > 0.9


def test_too_few_or_featureless_images_are_refused():
    with pytest.raises(UsageError, match="need 20 images"):
        fit_shield([torch.rand(8, 4)] * 19, torch.rand(19, 3), "tokens", QUICK)
    with pytest.raises(UsageError, match="stands out"):
        fit_shield([torch.ones(8, 4)] * 20, torch.rand(20, 3), "tokens", QUICK)
