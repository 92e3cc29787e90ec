"""Every attack by name, with the authors' settings and a budget that suits a CPU."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from pixelwall.attacks.apgd import APGD, APGDT
from pixelwall.attacks.base import Attack
from pixelwall.attacks.controls import GaussianNoise, NoAttack
from pixelwall.attacks.cw import CW
from pixelwall.attacks.deepfool import DeepFool
from pixelwall.attacks.fab import FAB
from pixelwall.attacks.features import FeatureMatching, MAttack
from pixelwall.attacks.foa import FOA
from pixelwall.attacks.jailbreak import Jailbreak
from pixelwall.attacks.pgd import BIM, EOTPGD, FGSM, MIM, PGD
from pixelwall.attacks.square import Square
from pixelwall.attacks.ssa_cwa import SSACWA
from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings

Preset = Literal["quick", "paper"]

_CLASSIFIER: tuple[type[Attack], ...] = (FGSM, BIM, PGD, MIM, EOTPGD, CW, APGD, APGDT, FAB, DeepFool, Square)
_OTHERS: tuple[type[Attack], ...] = (
    FeatureMatching,
    MAttack,
    FOA,
    SSACWA,
    Jailbreak,
    GaussianNoise,
    NoAttack,
)
METHODS: dict[str, type[Attack]] = {kind.name: kind for kind in _CLASSIFIER + _OTHERS}

_THRIFTY = {
    "steps": 60,
    "update": "momentum",
    "decay": 0.8,
    "least_step": 3 / 16,
    "crop": (0.4, 1),
    "take_turns": True,
    "target_crops": 4,
    "repel": 0.3,
}
"""60 passes through a base-size encoder, where the authors make 900 and as many again for the target."""

PRESETS: dict[Preset, dict[str, dict[str, Any]]] = {
    "quick": {
        "m-attack": _THRIFTY,
        "foa": _THRIFTY,
        "ssa-cwa": {"steps": 20, "samples": 3},
        "jailbreak": {"steps": 60},
        "square": {"steps": 1000},
    },
    "paper": {
        "foa": {"weighting": "whole-image"},
        "apgd": {"steps": 100},
        "apgd-t": {"steps": 100},
        "fab": {"steps": 100},
        "jailbreak": {"step_size": 1 / 255},
    },
}
"""Changes to each class's defaults."""

FOR_TEXT: dict[str, dict[str, Any]] = {
    name: {"steps": 60} for name in ("bim", "pgd", "mim", "eot-pgd", "apgd")
}
"""Changes for a VLM: a whole sentence takes far more pushing than one class does."""
FOR_TEXT["cw"] = {"c": 100}

_CLIPS = (
    "openai/clip-vit-base-patch16",
    "openai/clip-vit-base-patch32",
    "laion/CLIP-ViT-G-14-laion2B-s12B-b42K",
)
MIXED_ENCODERS = (
    "google/siglip-base-patch16-224",
    "timm/vit_base_patch16_clip_224.openai",
    "facebook/dinov2-small",
)
"""A VLM's tower is nearly always a SigLIP or a CLIP. Small encoders trained without text do not steer one."""
ENCODERS: dict[Preset, dict[str, tuple[str, ...]]] = {
    "quick": {"m-attack": MIXED_ENCODERS, "foa": MIXED_ENCODERS},
    "paper": {
        "m-attack": _CLIPS,
        "foa": _CLIPS,
        "ssa-cwa": (
            "google/vit-base-patch16-224-in21k",
            "Salesforce/blip2-opt-2.7b",
            "openai/clip-vit-base-patch32",
        ),
    },
}
"""Where they are not `SMALL_ENCODERS`."""
SMALL_ENCODERS = ("facebook/dinov2-small", "timm/vit_small_patch16_224.augreg_in21k_ft_in1k")
DEFAULT_CLASSIFIER = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_attack(method: str, settings: Mapping[str, Any] | None = None, preset: Preset = "quick") -> Attack:
    """The named attack, with `settings` laid over the preset."""
    if method not in METHODS:
        raise UsageError(f"unknown attack {method!r}; choose from {', '.join(METHODS)}")
    return checked(METHODS[method], PRESETS[preset].get(method, {}) | dict(settings or {}), method)


def checked(kind: type[Settings], settings: Mapping[str, Any], subject: str) -> Any:
    """`kind(**settings)`, or a `UsageError` that names the setting at fault."""
    try:
        return kind(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(kind.model_fields) or "none"
            raise UsageError(f"{subject} has no setting {first['loc'][0]!r}; it has: {known}") from error
        raise UsageError(": ".join([subject, *map(str, first["loc"][:1]), first["msg"]])) from error
