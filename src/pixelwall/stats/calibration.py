"""Thresholds from clean scores alone.

A new clean score is equally likely to take any rank among `n` calibration scores. So the threshold with
`k` of them above it is passed with probability at most (k + 1) / (n + 1), whatever their distribution.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from pixelwall.core.errors import UsageError
from pixelwall.stats.rates import Rate, beta_quantile


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """Flag scores strictly above `threshold`."""

    threshold: float
    fpr: float
    size: int
    above: int
    interval: tuple[float, float]
    """95% interval for the true false-alarm rate on images like the calibration set."""


def required_size(fpr: float) -> int:
    """The fewest clean images that can support this false-alarm rate."""
    return math.ceil(1 / _exact(fpr)) - 1


def check_size(size: int, fpr: float) -> None:
    if size < (needed := required_size(fpr)):
        raise UsageError(
            f"a false-alarm rate of {fpr:g} needs at least {needed} clean images, and there are {size}; "
            "add images or ask for a higher rate"
        )


def calibrate(scores: ArrayLike, fpr: float) -> Threshold:
    """The lowest threshold whose expected false-alarm rate is at most `fpr`."""
    ranked = np.sort(_finite(scores))[::-1]
    size = len(ranked)
    check_size(size, fpr)
    rank = math.floor(_exact(fpr) * (size + 1))
    threshold = float(ranked[rank - 1])
    above = int((ranked > threshold).sum())
    # The true rate follows Beta(rank, size + 1 - rank). Ties can only lower it, which voids the lower end.
    tied = (ranked == threshold).sum() > 1
    low = Rate(above, size).interval[0] if tied else beta_quantile(0.025, rank, size + 1 - rank)
    high = beta_quantile(0.975, rank, size + 1 - rank)
    return Threshold(threshold=threshold, fpr=fpr, size=size, above=above, interval=(low, high))


def interpolated_quantile(scores: ArrayLike, fpr: float) -> float:
    """The SAEgis paper's rule. It has no guarantee, and on small sets it errs more often than `fpr`."""
    values = _finite(scores)
    if not values.size:
        raise UsageError("there are no clean scores to take a quantile of")
    return float(np.quantile(values, float(1 - _exact(fpr))))


def _exact(fpr: float) -> Fraction:
    """The rate as it was typed: in floats, 0.29 * 100 falls short of 29."""
    if not 0 < fpr < 1:
        raise UsageError(f"the false-alarm rate must be between 0 and 1, such as 0.01 for 1%, not {fpr:g}")
    return Fraction(fpr).limit_denominator(10**12) or Fraction(fpr)


def _finite(scores: ArrayLike) -> np.ndarray:
    values = np.asarray(scores, dtype=float)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise UsageError("calibration needs one finite score an image")
    return values
