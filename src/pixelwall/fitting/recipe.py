"""From clean images to a calibrated detector for the user's own model."""

import random
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from pixelwall.core.errors import ImageError, UsageError
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.part import Scorer
from pixelwall.detectors.record import Calibration, DetectorRecord, ModelRecord, Probe
from pixelwall.firewall.model_views import ModelViews
from pixelwall.firewall.probe import make_probe, probe_picture
from pixelwall.firewall.standalone import Firewall
from pixelwall.fitting import own_attacks, textures
from pixelwall.fitting.evidence import ActivationCache, Evidence
from pixelwall.fitting.gating import recipe as gating
from pixelwall.fitting.methods import GATING, Method, find_method
from pixelwall.fitting.observer import Observer
from pixelwall.fitting.options import FitOptions
from pixelwall.images.load import ImageSource
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention import PROBE_PREFIX
from pixelwall.models.surrogates import load_surrogate
from pixelwall.stats.calibration import calibrate, interpolated_quantile, required_size
from pixelwall.stats.rates import Rate

SURROGATE = "facebook/dinov2-small"
FEWEST_TO_FIT = 8
MOST_TO_FIT = 800
"""The paper's number. Any more clean images go to calibration."""
_VIEWS_TO_FIT = 3
"""Of a tiled picture: the whole, and two tiles. Calibration always uses every view."""
_ATTACKS, _TRIAL_ATTACKS = 48, 8


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: str = "refined"
    layers: Sequence[str] = ()
    """By default the method's own."""
    fpr: float = 0.01
    paper_threshold: bool = False
    """Eq. 4 as its authors compute it, by interpolation. It errs more often than `fpr` on small sets."""
    surrogates: Sequence[str] = ()
    """Encoders to make attacks on. By default DINOv2-small, and the model itself unless it is a VLM."""
    attacks: int | None = None
    """How many pictures to attack when no attacked images are given. By default, the method's own number."""
    attack_steps: int = own_attacks.STEPS
    options: FitOptions = field(default_factory=FitOptions)

    def split(self, count: int) -> int:
        """How many of `count` clean images are fitted on. The rest, at least half, set the threshold."""
        calibration = required_size(self.fpr)
        if (fitted := min(count // 2, count - calibration, MOST_TO_FIT)) < FEWEST_TO_FIT:
            needed = max(calibration, FEWEST_TO_FIT) + FEWEST_TO_FIT
            raise UsageError(
                f"a false-alarm rate of {self.fpr:g} needs at least {needed} clean images, and there "
                f"are {count}; add images or ask for a higher rate"
            )
        return fitted


class Fitted(NamedTuple):
    detector: Detector
    caught: Rate | None
    """Of fresh attacks on pictures that were not fitted on. None if `fit` made no attacks."""


def fit(
    adapter: Adapter,
    clean: Sequence[ImageSource],
    attacked: Sequence[ImageSource] = (),
    recipe: Recipe | None = None,
    observer: Observer | None = None,
) -> Fitted:
    """Fits a detector on half of `clean`, and sets its threshold on the other half."""
    recipe, observer = recipe or Recipe(), observer or Observer()
    fitted_on = recipe.split(len(clean))
    shuffled = random.Random(recipe.options.seed).sample(list(clean), len(clean))
    to_fit, held_out = shuffled[:fitted_on], shuffled[fitted_on:]
    if recipe.method == GATING:
        return _fit_gating(adapter, to_fit, held_out, attacked, recipe, observer)
    method = find_method(recipe.method)
    layers = _layers(adapter, method, recipe)
    repairs = method.repairs(adapter, observer.quiet().pictures(shuffled), recipe.options)
    pairs, trials = [], []
    if method.needs_attacks and not attacked:
        pairs, trials = _attack(
            adapter, (to_fit[: recipe.attacks or _ATTACKS], held_out[:_TRIAL_ATTACKS]), recipe, observer
        )
    with tempfile.TemporaryDirectory(prefix="pixelwall-") as folder:
        evidence = _gather(adapter, layers, to_fit, attacked, pairs, recipe, observer, Path(folder))
        for _ in observer.track([None], "Training", 1):
            scorer = method.fit(evidence, layers, replace(recipe.options, device=adapter.device))
        del evidence  # Its files are mapped into memory, and cannot be removed everywhere while they are.
    firewall = _calibrate(ModelViews.on(adapter, [scorer]), scorer, held_out, recipe, observer)
    verdicts = firewall.scan_many(pair.attacked for pair in trials)
    detector = Detector(firewall.detector.record, [*firewall.detector.parts, *repairs])
    return Fitted(detector, Rate.of([not verdict.allowed for verdict in verdicts]) if trials else None)


def _fit_gating(
    adapter: Adapter,
    to_fit: Sequence[ImageSource],
    held_out: Sequence[ImageSource],
    attacked: Sequence[ImageSource],
    recipe: Recipe,
    observer: Observer,
) -> Fitted:
    seed = recipe.options.seed
    scorer, gates = gating.fit_parts(adapter, to_fit, attacked, recipe.layers, recipe.attacks, seed, observer)
    firewall = _calibrate(ModelViews.on(adapter, [scorer]), scorer, held_out, recipe, observer)
    trials = gating.fresh_scores(adapter, scorer, held_out[:_TRIAL_ATTACKS], seed, observer.quiet())
    caught = Rate.of(score > firewall.detector.record.calibration.threshold for score in trials)
    return Fitted(Detector(firewall.detector.record, [scorer, gates]), caught)


def _layers(adapter: Adapter, method: Method, recipe: Recipe) -> tuple[str, ...]:
    """The layers to read, checked before any long work."""
    layers = tuple(dict.fromkeys(recipe.layers or recipe.options.saes or method.layers(adapter)))
    if any(layer.startswith(PROBE_PREFIX) != method.reads_attention for layer in layers):
        raise UsageError(
            f"layers such as '{PROBE_PREFIX}Is there a clock?' are for the pip method, which reads no others"
        )
    if (features := recipe.options.features or 0) > recipe.options.sae.latents and not recipe.options.saes:
        raise UsageError(f"cannot select {features} features from {recipe.options.sae.latents} latents")
    example = adapter.activations([probe_picture()], layers, max_views=1)[0]
    for layer, sae in recipe.options.saes.items():
        if layer in example and sae.width != example[layer].shape[-1]:
            raise UsageError(
                f"the SAE of {layer} is {sae.width} wide, but that layer is {example[layer].shape[-1]}"
            )
    return layers


def _attack(
    adapter: Adapter, groups: Sequence[Sequence[ImageSource]], recipe: Recipe, observer: Observer
) -> list[list[own_attacks.Pair]]:
    names = recipe.surrogates or dict.fromkeys(
        [SURROGATE, *[adapter.name] * (not adapter.family.language_path)]
    )
    encoders = [load_surrogate(name, device=adapter.device) for name in names]
    made = []
    for sources in groups:
        pairs = own_attacks.attack_pictures(
            observer.quiet().pictures(sources),
            encoders,
            adapter.device,
            recipe.attack_steps,
            recipe.options.seed,
        )
        made.append(list(observer.track(pairs, "Making attacks", len(sources))))
    return made


def _gather(
    adapter: Adapter,
    layers: Sequence[str],
    clean: Sequence[ImageSource],
    attacked: Sequence[ImageSource],
    pairs: Sequence[own_attacks.Pair],
    recipe: Recipe,
    observer: Observer,
    folder: Path,
) -> Evidence:
    caches = {name: ActivationCache(folder / name) for name in ("clean", "attacked")}

    def add(name: str, pictures: Iterable[Image], what: str, total: int) -> None:
        caches[name].extend(
            adapter, observer.track(pictures, f"Reading {what}", total), layers, _VIEWS_TO_FIT
        )

    refining, seed = find_method(recipe.method).wants_look_alikes, recipe.options.seed
    originals, pairs = pairs, list(own_attacks.with_variants(pairs, seed)) if refining else pairs
    # Twins go first in both caches, so that they draw the same tiles.
    add("attacked", (pair.attacked for pair in pairs), "attacks", len(pairs))
    add("clean", (pair.clean for pair in pairs), "their clean twins", len(pairs))
    add("attacked", observer.pictures(attacked), "attacked images", len(attacked))
    add("clean", observer.pictures(clean), "clean images", len(clean))
    if len(caches["clean"]) - len(pairs) < FEWEST_TO_FIT or (attacked and not caches["attacked"]):
        raise UsageError("too few of the images can be read")
    if refining:
        some = clean[-max(FEWEST_TO_FIT, len(clean) // 5) :]
        add(
            "clean",
            own_attacks.look_alikes(observer.quiet().pictures(some), seed),
            "noisy look-alikes",
            len(some),
        )
        for name, given in (("clean", clean), ("attacked", attacked)):
            sources = [getattr(pair, name) for pair in originals] or given
            copies = textures.textured(observer.quiet().pictures(sources), seed)
            add(name, copies, f"textured copies of {name} images", min(len(sources), textures.MOST))
    return Evidence(**caches)


def _calibrate(
    engine: ModelViews, scorer: Scorer, clean: Sequence[ImageSource], recipe: Recipe, observer: Observer
) -> Firewall:
    """Scores held-out images exactly as `scan` will, and sets the threshold from them."""
    adapter = engine.adapter
    record = DetectorRecord(
        model=ModelRecord(id=adapter.name, revision=adapter.revision),
        views="model",
        preprocessing=adapter.preprocessing,
        calibration=Calibration(threshold=0, fpr=recipe.fpr, size=1, above=0, interval=(0, 1)),
        probe=Probe(score=0, tolerance=0),
    )
    draft, scores = Detector(record, [scorer]), []
    verdicts = observer.track(Firewall(draft, engine).scan_many(clean), "Calibrating", len(clean))
    for source, verdict in zip(clean, verdicts, strict=True):
        if verdict.score is None:
            observer.failed(source, ImageError(verdict.reason))
        else:
            scores.append(verdict.score)
    calibration = _threshold(scores, recipe)
    # Another precision or device moves a score by a few hundredths of itself, or of the clean scores' spread.
    probe = make_probe(engine)
    probe = Probe(score=probe.score, tolerance=max(probe.tolerance, 0.5 * statistics.pstdev(scores)))
    return Firewall(draft.with_record(calibration=calibration, probe=probe), engine)


def _threshold(scores: Sequence[float], recipe: Recipe) -> Calibration:
    rule = calibrate(scores, recipe.fpr)
    floor = None if recipe.method == GATING else find_method(recipe.method).least_threshold
    if recipe.paper_threshold:
        threshold = interpolated_quantile(scores, recipe.fpr)
        above = Rate.of([score > threshold for score in scores])
        rule = replace(rule, threshold=threshold, above=above.hits, interval=above.interval)
    elif floor is not None and floor > rule.threshold:
        # A higher threshold flags no more, so the interval's upper end still holds.
        over = sum(score > floor for score in scores)
        rule = replace(rule, threshold=floor, above=over, interval=(0, rule.interval[1]))
    return Calibration(**asdict(rule))
