"""A study turns part of a config into findings. To add a kind, subclass `Study` and name it in `KINDS`."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.evaluation.defence import DefenceSpec
from pixelwall.evaluation.findings import Findings
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.samples import Sample

KINDS = {
    "detection": "pixelwall.evaluation.studies.detection:Detection",
    "accuracy": "pixelwall.evaluation.studies.accuracy:Accuracy",
    "hijack": "pixelwall.evaluation.studies.hijack:Hijack",
    "jailbreak": "pixelwall.evaluation.studies.jailbreak:Jailbreak",
    "diagnosis": "pixelwall.evaluation.studies.diagnosis:Diagnosis",
    "patch": "pixelwall.evaluation.studies.patch:Patch",
    "spectrum": "pixelwall.evaluation.studies.spectrum:Spectra",
}
CLEAN = "clean"
"""Stands where an attack's name would."""

Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Study(Settings):
    title: str | None = None
    notes: str = ""
    data: Names = Field(min_length=1)

    @property
    def defence_names(self) -> tuple[str, ...]:
        return ()

    def check(self, lab: Lab) -> None:
        """Raises what can be known to go wrong before any study runs."""
        for name in self.data:
            lab.data(name).clean("test")

    @abstractmethod
    def run(self, lab: Lab) -> Findings: ...


class DefenceStudy(Study):
    attacks: Names = ()
    defences: Names = ()
    vary: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    """An ablation: each value of each setting in turn, on every defence that has that setting."""

    @property
    def defence_names(self) -> tuple[str, ...]:
        return self.defences

    def check(self, lab: Lab) -> None:
        super().check(lab)
        if CLEAN in self.attacks:
            raise UsageError(
                f"{CLEAN!r} is the name of the unattacked images; call the attack something else"
            )
        self.variants(lab)
        for name in self.data:
            lab.made(name, self.attacks)

    def variants(self, lab: Lab) -> dict[str, DefenceSpec]:
        """The defences, by the name that the report gives them."""
        specs = {name: lab.config.defences[name] for name in self.defences}
        if idle := self.vary.keys() - {field for spec in specs.values() for field in type(spec).model_fields}:
            raise UsageError(f"`vary` names {min(idle)!r}, which none of the study's defences has")
        return {label: each for name in specs for label, each in self._varied(lab, name)}

    def _varied(self, lab: Lab, name: str) -> Iterator[tuple[str, DefenceSpec]]:
        spec = lab.config.defences[name]
        changes = [
            (key, value) for key in self.vary if key in type(spec).model_fields for value in self.vary[key]
        ]
        if not changes:
            yield name, spec
        for key, value in changes:
            shown = " + ".join(map(str, value)) if isinstance(value, list) else value
            yield f"{name}, {key} {shown}", lab.config.varied(name, key, value)


def record_of(sample: Sample, **fields: Any) -> dict[str, Any]:
    sizes = {name: sample.outcome[name] for name in ("linf", "l2") if name in sample.outcome}
    return {"picture": sample.picture, "path": str(sample.path)} | sizes | fields
