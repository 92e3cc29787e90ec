"""A detector in front of a repair."""

from dataclasses import replace

from pixelwall.core.errors import UsageError
from pixelwall.evaluation.defence import Defence, DefenceSpec, Source
from pixelwall.evaluation.guard import Guard


class Loop(DefenceSpec):
    """Flagged images are repaired and scanned again, and blocked if they are still flagged."""

    detector: str
    repair: str
    """Both name other defences of the config."""

    def uses(self) -> tuple[str, ...]:
        return (self.detector, self.repair)

    def build(self, source: Source) -> Defence:
        lab = source.lab
        detector, repair = (
            Guard(lab, lab.config.defences[name], source.data, source.attacks, source.defaults).defence
            for name in self.uses()
        )
        if detector.score is None or not repair.repairs:
            raise UsageError(f"a loop needs {self.detector} to detect and {self.repair} to repair")
        mending = ("purify", "differentiable", "install", "rewrite")
        return replace(detector, **{name: getattr(repair, name) for name in mending})
