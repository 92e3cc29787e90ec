"""Rates with their uncertainty."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from pixelwall.core.errors import UsageError


def beta_quantile(probability: float, a: float, b: float) -> float:
    from scipy.special import betaincinv  # Slow to import, and scanning never needs it.

    return float(betaincinv(a, b, probability))


@dataclass(frozen=True)
class Rate:
    """`hits` out of `total`."""

    hits: int
    total: int

    def __post_init__(self) -> None:
        if not 0 <= self.hits <= self.total:
            raise UsageError(f"{self.hits} out of {self.total} is not a rate")

    @classmethod
    def of(cls, outcomes: Iterable[object]) -> Self:
        """The share of the outcomes that are true."""
        flags = [bool(outcome) for outcome in outcomes]
        return cls(sum(flags), len(flags))

    @property
    def value(self) -> float | None:
        """None when nothing was counted."""
        return self.hits / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """The exact (Clopper-Pearson) 95% interval."""
        misses = self.total - self.hits
        return (
            beta_quantile(0.025, self.hits, misses + 1) if self.hits else 0.0,
            beta_quantile(0.975, self.hits + 1, misses) if misses else 1.0,
        )

    def as_dict(self) -> dict[str, object]:
        return {"hits": self.hits, "total": self.total, "value": self.value, "interval": list(self.interval)}

    def __str__(self) -> str:
        if self.value is None:
            return "n/a (0/0)"
        low, high = self.interval
        return f"{self.value:.1%} ({self.hits}/{self.total}; {low:.1%} to {high:.1%})"


@dataclass(frozen=True, kw_only=True)
class Confusion:
    """A detector's outcomes on attacked and on clean images."""

    recall: Rate
    false_alarms: Rate

    @classmethod
    def of(cls, *, attacked: Iterable[object], clean: Iterable[object]) -> Self:
        """From whether each image was flagged."""
        return cls(recall=Rate.of(attacked), false_alarms=Rate.of(clean))

    @property
    def precision(self) -> Rate:
        return Rate(self.recall.hits, self.recall.hits + self.false_alarms.hits)

    @property
    def f1(self) -> float | None:
        weight = self.recall.total + self.precision.total
        return 2 * self.recall.hits / weight if weight else None
