"""The TOML file: reading it, laying it over the one it extends, and checking every name before any work."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from pydantic import Field, ValidationError

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings, describe_invalid
from pixelwall.evaluation import defence
from pixelwall.evaluation.attacking import AttackSpec
from pixelwall.evaluation.data import DataSpec
from pixelwall.evaluation.defence import DefenceSpec
from pixelwall.evaluation.studies import base
from pixelwall.evaluation.studies.base import Study
from pixelwall.images.tables import read_text

Tables = dict[str, dict[str, Any]]

_PATH_KEYS = ("model", "models", "path", "saes", "judge", "prompts")


class _File(Settings):
    title: str = "Evaluation"
    notes: str = ""
    seed: int = Field(default=0, ge=0, lt=2**63)
    fpr: float = Field(default=0.01, gt=0, lt=1)
    threshold: Literal["conformal", "interpolated"] = "conformal"
    data: Tables = Field(min_length=1)
    attacks: Tables = Field(default_factory=dict)
    defences: Tables = Field(default_factory=dict)
    studies: Tables = Field(min_length=1)


@dataclass(frozen=True, kw_only=True)
class Config:
    title: str
    notes: str
    seed: int
    fpr: float
    """The false-alarm rate that detectors without a threshold of their own are calibrated for."""
    threshold: str
    """`conformal` holds `fpr` on average; `interpolated` is the SAEgis paper's quantile."""
    data: dict[str, DataSpec]
    attacks: dict[str, AttackSpec]
    defences: dict[str, DefenceSpec]
    studies: dict[str, Study]
    folder: Path
    table: dict[str, Any]
    """The whole file as read, for the record."""

    def varied(self, name: str, key: str, value: Any) -> DefenceSpec:
        """The defence `name` with one setting changed, checked as the file's own are."""
        spec, where = self.defences[name], f"vary.{key} on defences.{name}"
        spec = validated(type(spec), spec.model_dump(exclude_unset=True) | {key: value}, where)
        self.check_parts(spec, where)
        return spec

    def check_parts(self, spec: DefenceSpec, where: str) -> None:
        check_names(spec.uses(), [name for name, each in self.defences.items() if not each.uses()], where)
        check_names(spec.reads(), self.data, where)


def load_config(path: str | os.PathLike[str], changes: Sequence[str] = ()) -> Config:
    """`changes` are lines of TOML, such as `data.coco.test = 10`, laid over the file."""
    path = Path(path)
    table = _read(path, ())
    for change in changes:
        table = _merged(table, _located(_parse(change, f"--set {change!r}"), Path.cwd()))
    file = validated(_File, table, str(path))
    config = Config(
        **file.model_dump(include={"title", "notes", "seed", "fpr", "threshold"}),
        data={name: validated(DataSpec, each, f"data.{name}") for name, each in file.data.items()},
        attacks={name: validated(AttackSpec, each, f"attacks.{name}") for name, each in file.attacks.items()},
        defences={
            name: _of_kind(each, f"defences.{name}", defence.KINDS, DefenceSpec)
            for name, each in file.defences.items()
        },
        studies={
            name: _of_kind(each, f"studies.{name}", base.KINDS, Study) for name, each in file.studies.items()
        },
        folder=path.parent,
        table=table,
    )
    for name, data in config.data.items():
        check_names([data.targets or name], config.data, f"data.{name}.targets")
    for name, spec in config.defences.items():
        config.check_parts(spec, f"defences.{name}")
    for name, study in config.studies.items():
        check_names(study.data, config.data, f"studies.{name}")
        check_names(study.defence_names, config.defences, f"studies.{name}")
    return config


def check_names(names: Iterable[str], known: Iterable[str], where: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"{where} names {unknown[0]!r}, which is not one of: {', '.join(known) or 'none'}")


def validated[S: Settings](kind: type[S], table: Mapping[str, Any], where: str) -> S:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        if unknown := [item["loc"] for item in error.errors() if item["type"] == "extra_forbidden"]:
            known = f"; it has: {', '.join(kind.model_fields)}" * (len(unknown[0]) == 1)
            raise UsageError(f"{where} has no setting {'.'.join(map(str, unknown[0]))!r}{known}") from error
        problem = describe_invalid(error).replace("Value error, ", "").removeprefix(": ")
        raise UsageError(f"{where}: {problem}") from error


def _of_kind(table: Mapping[str, Any], where: str, kinds: Mapping[str, str], root: Any) -> Any:
    settings = dict(table)
    kind = str(settings.pop("kind", ""))
    if kind not in kinds and ":" not in kind:
        raise UsageError(f"{where} needs a `kind`: one of {', '.join(kinds)}, or your own `module:Class`")
    try:
        found = resolve_name(kinds.get(kind, kind))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{where}: cannot import {kind!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, root)):
        raise UsageError(f"{where}: {kind!r} is not a {root.__name__}")
    return validated(found, settings, where)


def _read(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extending:
        raise UsageError(f"{path} extends itself")
    table = _located(_parse(read_text(path), str(path)), path.parent)
    if "extends" not in table:
        return table
    return _merged(_read(path.parent / str(table.pop("extends")), (*extending, path.resolve())), table)


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "; write paths with / or in 'single quotes'" * ("\\" in text)
        raise UsageError(f"{where} is not valid TOML: {error}{hint}") from error


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, except `preprocessing`, whose keys make sense for one model only."""
    tables = (key for key, value in above.items() if isinstance(value, dict) and key != "preprocessing")
    both = [key for key in tables if isinstance(below.get(key), dict)]
    return {**below, **above, **{key: _merged(below[key], above[key]) for key in both}}


def _located(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes local models, detectors and prompt files absolute. Data paths have their own root."""

    def locate(key: str, value: Any) -> Any:
        if (key, value) == ("judge", "canary"):  # A word, even beside a folder of that name.
            return value
        if isinstance(value, dict):
            return {name: locate(name, each) for name, each in value.items()}
        if isinstance(value, list) and key in _PATH_KEYS and key != "prompts":
            return [locate(key, each) for each in value]
        if isinstance(value, str) and value and (key in _PATH_KEYS or value.startswith(("./", "../"))):
            # Loaders also look in the working folder, and the cache notices changes only to absolute paths.
            places = (root / os.path.expanduser(value) for root in (folder, Path()))  # noqa: PTH111
            return next((str(place.resolve()) for place in places if os.path.exists(place)), value)  # noqa: PTH110
        return value

    return {key: value if key == "data" else locate(key, value) for key, value in table.items()}
