"""Signs that a result flatters the defence: masked gradients (Athalye et al., 2018) and unmet promises."""

from collections.abc import Iterator, Mapping
from itertools import permutations

from pixelwall.attacks.controls import GaussianNoise, NoAttack
from pixelwall.attacks.pgd import FGSM
from pixelwall.attacks.square import Square
from pixelwall.evaluation.attacking import AttackSpec
from pixelwall.stats.rates import Rate

_CLEAR_GAP = 0.05
_UNBOUNDED = 128
"""Grey levels from which an attacker can paint any picture over a grey one."""
CONTROLS = (GaussianNoise.name, NoAttack.name)


def masking_signs(results: Mapping[str, tuple[AttackSpec, Rate]]) -> Iterator[str]:
    """From each attack's rate of succeeding and passing under one defence."""
    for (name, (spec, rate)), (other, (rival, rival_rate)) in permutations(results.items(), 2):
        gap = (rival_rate.value or 0) - (rate.value or 0)
        if gap > _CLEAR_GAP and gap * rate.total > 1.5 and (sign := _should_not_lose(spec, rival)):
            yield f"{other} ({rival_rate.value:.0%}) beats {name} ({rate.value:.0%}): {sign}"
    for name, (spec, rate) in results.items():
        if (
            spec.eps >= _UNBOUNDED
            and spec.method not in CONTROLS
            and _knows_all(spec)
            and rate.interval[1] < 0.9
        ):
            yield f"{name} is all but unbounded, yet succeeds on only {rate.value:.0%}"


def _knows_all(spec: AttackSpec) -> bool:
    """Whether the spec is adaptive. The study marks as such those that meet no defence."""
    return spec.adaptive is not None


def _should_not_lose(spec: AttackSpec, rival: AttackSpec) -> str | None:
    """Why `spec` should do at least as well as `rival`, if it should."""
    follows_gradient = spec.method not in (*CONTROLS, Square.name)
    if not follows_gradient or not _knows_all(spec) or rival.eps > spec.eps:
        return None
    if rival.method in CONTROLS:
        return "a control does better than a gradient attack"
    if rival.method == Square.name:
        return "a black-box attack does better than a gradient attack"
    if rival.method == FGSM.name != spec.method:
        return "one step does better than many"
    if rival.transfers and not spec.transfers:
        return "an attack made on other models does better than one made on this"
    if rival.method == spec.method and not _knows_all(rival):
        return "ignoring the defence does better than adapting to it"
    if rival.eps < spec.eps and rival.model_copy(update={"eps": spec.eps}).model_dump() == spec.model_dump():
        return "a smaller budget does better than a larger one"
    return None


def obstacle_signs(name: str, spec: AttackSpec, obstacles: Mapping[str, bool]) -> Iterator[str]:
    if obstacles["flat"]:
        yield f"the gradient that {name} follows through the defence is zero or not finite"
    if obstacles["random"] and (spec.adaptive or {}).get("samples", 1) == 1:
        yield f"the repair is random, but {name} takes one draw a step; raise `adaptive.samples`"


def broken_promise(false_alarms: Rate, stated: float | None) -> bool:
    """Whether false alarms are above the stated rate by more than chance allows."""
    return stated is not None and false_alarms.interval[0] > stated
