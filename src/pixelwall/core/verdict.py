"""The result of scanning one image."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, Self


class Box(NamedTuple):
    """A rectangle in pixels of the upright image."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the firewall decided about one image. Let it through only if `allowed`."""

    verdict: Literal["clean", "adversarial", "error"]
    score: float | None = None
    """Higher is more suspect. None for an error."""
    threshold: float | None = None
    """An image of this size is flagged when its score is above this. None for an error."""
    kind: str | None = None
    """The kind of attack found, such as `perturbation`. None unless adversarial."""
    reason: str = ""
    region: Box | None = None
    """Where the attack was found. None unless adversarial."""

    @classmethod
    def failed(cls, reason: str) -> Self:
        return cls(verdict="error", reason=reason)

    @property
    def allowed(self) -> bool:
        return self.verdict == "clean"

    def as_dict(self) -> dict[str, Any]:
        """The fields of a `scan --json` line, less `path`."""
        return {name: getattr(self, name) for name in ("verdict", "score", "threshold", "kind", "reason")}

    def __bool__(self) -> NoReturn:
        # `if firewall.scan(x):` reads as "is safe" to some and "is flagged" to others.
        raise TypeError("a Verdict has no truth value; test `verdict.allowed`")
