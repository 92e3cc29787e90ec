"""Guards a model in its own process, on the activations that it computes anyway."""

import functools
import math
import os
import threading
from pathlib import Path
from typing import Any, Literal, Self

from pixelwall.core.errors import AdversarialImageError, DetectorError, ModelError, UsageError
from pixelwall.detectors.detector import Detector
from pixelwall.firewall.model_views import ModelViews
from pixelwall.firewall.probe import check_probe, probe_picture
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention import PROBE_PREFIX
from pixelwall.models.calls import Call, intercept, release, unintercepted
from pixelwall.models.families import Inputs, Views
from pixelwall.models.loading import family_of, name_of
from pixelwall.models.preprocessing import differences, out_of_range, settings_of
from pixelwall.models.tap import Tap
from pixelwall.repair.base import ModelRepair, PixelRepair

# Ways to show the model pictures that a detector cannot score.
_UNSCORED = ("pixel_values_videos", "mm_encoder_outputs", "image_hidden_states")


class Guard:
    """The context manager that `protect` returns. It can be entered many times, and from several threads."""

    def __init__(self, model: Any, detector: Detector, processor: Any = None) -> None:
        self.detector, record = detector, detector.record
        family, name = family_of(model), name_of(model)
        self._advice = f"run `pixelwall fit --model {name or 'MODEL'} --clean DIR --out DETECTOR`"
        if record.views != "model":
            raise DetectorError(
                f"this detector scans images with a model of its own; to guard yours, {self._advice}"
            )
        if (
            name
            and name != record.model.id
            and not any(Path(one).is_absolute() or Path(one).is_dir() for one in (name, record.model.id))
        ):
            raise DetectorError(f"this detector is for {record.model.id}, not {name}; {self._advice}")
        if processor is not None and (changed := differences(record.preprocessing, settings_of(processor))):
            raise self._other_preprocessing("; and with ".join(changed))
        source = (
            (name, None) if name and name != record.model.id else (record.model.id, record.model.revision)
        )
        self.adapter = Adapter(family, dict(record.preprocessing), *source)
        engine = ModelViews.on(self.adapter, detector.scorers)
        self._scorer = engine.scorer
        if any(layer.startswith(PROBE_PREFIX) for layer in self._scorer.layers):
            raise DetectorError("a PIP detector asks the model questions of its own; use it through Firewall")
        self._check_model(engine)
        self._points = [family.point(layer) for layer in self._scorer.layers]
        self._local = threading.local()

    @property
    def scores(self) -> dict[int, float]:
        """The score of each batch row that held an image, in this thread's latest call."""
        return getattr(self._local, "scores", {})

    def __enter__(self) -> Self:
        intercept(self.adapter.family, self.handle)
        return self

    def __exit__(self, *_: object) -> None:
        release(self.adapter.family, self.handle)

    def handle(self, call: Call) -> Any:
        """Runs one call, stopping it if an image is flagged. Other actions override this to catch that."""
        inputs, family = call.inputs, self.adapter.family
        if not self._begin(inputs):
            return call.proceed(inputs)
        with Tap(
            family, self._points, inputs, functools.partial(self._judge, inputs), copies=call.generating
        ):
            return call.proceed(inputs)

    def _begin(self, inputs: Inputs) -> bool:
        """Refuses a call that cannot be scored, and says whether it holds images."""
        self._local.scores = {}
        for key in _UNSCORED:
            if (value := inputs.get(key)) is not None and len(value):
                raise UsageError(f"protect cannot score {key}; pass images as pixel_values")
        if inputs.get("pixel_values") is None:
            return False
        family, settings = self.adapter.family, self.adapter.preprocessing
        if problem := family.mismatch(inputs, settings) or out_of_range(inputs["pixel_values"], settings):
            raise self._other_preprocessing(problem)
        return True

    def _judge(self, inputs: Inputs, found: dict[str, Views]) -> None:
        scores = self._scorer(found).tolist()
        if not all(map(math.isfinite, scores)):
            raise DetectorError("the detector gave a score that is not a number")
        # Sorted, so that a row keeps its worst view: clean images beside an attacked one cannot hide it.
        by_row = self._local.scores = dict(sorted(zip(self.adapter.family.rows(inputs), scores, strict=True)))
        if flagged := [
            row for row, score in by_row.items() if score > self.detector.record.calibration.threshold
        ]:
            raise AdversarialImageError(flagged)

    def _check_model(self, engine: ModelViews) -> None:
        record = self.detector.record
        try:
            with unintercepted(self.adapter.model):
                check_probe(engine.measure([probe_picture()])[0].score, record.probe)
        except (ModelError, DetectorError, RuntimeError, ValueError, KeyError) as error:
            raise DetectorError(
                f"this detector is for {record.model.id}, not this model ({error}); {self._advice}"
            ) from error

    def _other_preprocessing(self, problem: str) -> DetectorError:
        return DetectorError(
            f"the detector was fitted with {problem}. Preprocess as it expects, or {self._advice} "
            "with --preprocess NAME=VALUE"
        )


def protect(
    model: Any,
    detector: Detector | str | os.PathLike[str],
    *,
    processor: Any = None,
    action: Literal["block", "repair", "log"] = "block",
    method: str | PixelRepair | ModelRepair | None = None,
    purify: bool = False,
) -> Guard:
    """Guards a transformers or timm model with a detector fitted to it.

    Inside the `with` block, a call that holds a flagged image raises `AdversarialImageError` before
    any token is produced. Other calls give exactly what they would have given.

    With `action="log"` it only warns. With `action="repair"` the call runs again with its flagged rows
    repaired by `method`, and raises only if one is still flagged; `purify` repairs every row.

    Each call is checked for signs of another preprocessing; give `processor` to have every setting
    compared. Making a guard runs the model once, so keep it rather than making one a request.

    >>> with protect(model, "my-detector"):  # doctest: +SKIP
    ...     model.generate(**inputs)
    """
    if action not in ("block", "repair", "log"):
        raise UsageError(f"there is no action {action!r}; choose from block, repair, log")
    if action != "repair" and (method is not None or purify):
        raise UsageError("`method` and `purify` need action='repair'")
    detector = detector if isinstance(detector, Detector) else Detector.load(detector)
    if action == "block":
        return Guard(model, detector, processor)
    from pixelwall.firewall.actions import LoggingGuard, RepairingGuard  # They extend Guard.

    if action == "log":
        return LoggingGuard(model, detector, processor)
    return RepairingGuard(model, detector, processor, method, purify)
