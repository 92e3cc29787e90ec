"""What a study hands to the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any, Self

from PIL.Image import Image
from scipy import stats

from pixelwall.stats.rates import Confusion, Rate, beta_quantile


@dataclass(frozen=True)
class Estimate:
    """A figure that is not a plain count, with its 95% interval."""

    value: float
    interval: tuple[float, float] | None = None
    percent: bool = True
    reference: float | None = None
    """The figure that a paper gives for it."""

    @classmethod
    def of_share(cls, share: float, pictures: int) -> Self:
        """For a rate pooled over cells that reuse pictures. Each counts once, so the interval errs wide."""
        hits, misses = share * pictures, (1 - share) * pictures
        low = beta_quantile(0.025, hits, misses + 1) if hits > 0 else 0.0
        return cls(share, (low, beta_quantile(0.975, hits + 1, misses) if misses > 0 else 1.0))

    @classmethod
    def of_f1(cls, f1: float, trials: int, reference: float | None = None) -> Self:
        """F1 is 2J / (1 + J), and J is the share of hits among the `trials` that are attacked or flagged."""
        low, high = cls.of_share(f1 / (2 - f1), trials).interval or (0, 1)
        return cls(f1, (2 * low / (1 + low), 2 * high / (1 + high)), reference=reference)

    @classmethod
    def of_confusion(cls, confusion: Confusion, reference: float | None = None) -> Self:
        return cls.of_f1(confusion.f1 or 0, confusion.recall.total + confusion.false_alarms.hits, reference)

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> Self:
        """With Student's interval."""
        mean, count = fmean(values), len(values)
        if count < 2:
            return cls(mean, percent=False)
        reach = float(stats.t.ppf(0.975, count - 1)) * stdev(values) / count**0.5
        return cls(mean, (mean - reach, mean + reach), percent=False)

    def as_dict(self) -> dict[str, object]:
        paper = {} if self.reference is None else {"reference": self.reference}
        return {"value": self.value, "interval": self.interval and list(self.interval), **paper}

    def written(self, value: float) -> str:
        return f"{value:.1%}" if self.percent else f"{value:.3f}"

    def __str__(self) -> str:
        spread = f" ({' to '.join(map(self.written, self.interval))})" if self.interval else ""
        paper = "" if self.reference is None else f", paper {self.written(self.reference)}"
        return self.written(self.value) + spread + paper


Cell = str | Rate | Estimate | None


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, Cell]]
    caption: str = ""
    folded: bool = False
    """Whether the report shows it only on a click."""

    @property
    def columns(self) -> list[str]:
        """Those that hold something, in order."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def as_dict(self) -> dict[str, object]:
        rows = [
            {
                name: cell.as_dict() if isinstance(cell, Rate | Estimate) else cell
                for name, cell in row.items()
            }
            for row in self.rows
        ]
        return {"title": self.title, "caption": self.caption, "rows": rows}


@dataclass(frozen=True)
class Figure:
    title: str
    svg: bytes


@dataclass(frozen=True)
class Example:
    """Pictures side by side, by caption."""

    title: str
    pictures: dict[str, Image]
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Findings:
    tables: list[Table]
    """The first is the headline."""
    figures: list[Figure] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
    """One for each image under each attack and defence."""
