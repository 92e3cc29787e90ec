from dataclasses import asdict

import numpy as np
import pytest

from pixelwall import UsageError
from pixelwall.detectors.record import Calibration
from pixelwall.stats.calibration import calibrate, interpolated_quantile, required_size


@pytest.mark.parametrize(("fpr", "size"), [(0.5, 1), (0.1, 9), (0.03, 33), (0.01, 99), (0.001, 999)])
def test_too_few_images_are_refused_with_the_number_needed(fpr, size):
    assert required_size(fpr) == size
    assert calibrate(np.arange(size), fpr).threshold == size - 1
    with pytest.raises(UsageError, match=f"at least {size} clean images"):
        calibrate(np.arange(size - 1), fpr)


@pytest.mark.parametrize(("size", "fpr"), [(19, 0.05), (99, 0.29), (250, 0.02)])
def test_the_guarantee_and_its_interval_hold(size, fpr):
    """For uniform scores the true false-alarm rate is one minus the threshold."""
    results = [calibrate(scores, fpr) for scores in np.random.default_rng(0).random((2000, size))]
    rates = np.array([1 - result.threshold for result in results])
    error = 3 * rates.std() / len(rates) ** 0.5
    assert fpr - 1 / (size + 1) + error < rates.mean() <= fpr + error
    low, high = results[0].interval
    assert np.mean((low <= rates) & (rates <= high)) == pytest.approx(0.95, abs=0.015)


def test_ties_leave_no_lower_bound():
    result = Calibration(**asdict(calibrate([0.0] * 500, 0.01)))
    assert (result.threshold, result.above, result.interval[0]) == (0, 0, 0)


def test_the_papers_quantile_interpolates():
    assert interpolated_quantile([0, 10], 0.02) == pytest.approx(9.8)


@pytest.mark.parametrize(
    ("scores", "fpr"), [([1], 0), ([1], 1), ([1], np.nan), ([1, np.nan], 0.5), ([], 0.5)]
)
@pytest.mark.parametrize("rule", [calibrate, interpolated_quantile])
def test_misuse(rule, scores, fpr):
    with pytest.raises(UsageError):
        rule(scores, fpr)
