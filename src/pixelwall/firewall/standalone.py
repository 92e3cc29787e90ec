"""The firewall on its own: images in, verdicts out."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Self, cast

import torch
from PIL.Image import Image
from torch import Tensor

from pixelwall.core.engine import Engine, Measurement
from pixelwall.core.errors import DetectorError, ImageError, UsageError
from pixelwall.core.verdict import Verdict
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.record import Calibration
from pixelwall.firewall.batching import Event, batches, events_of
from pixelwall.firewall.keyed import KeyedLook
from pixelwall.firewall.probe import check_probe, probe_picture
from pixelwall.firewall.windows import WindowViews
from pixelwall.images.limits import DEFAULT_LIMITS, Limits
from pixelwall.images.load import ImageSource
from pixelwall.images.readings import Reading
from pixelwall.images.scaling import scaling_evidence
from pixelwall.models.runtime import fast_dtype, pick_device
from pixelwall.stats.calibration import calibrate, required_size
from pixelwall.store.secret import checked_secret

_CALIBRATION_SECRET = "the same for every calibration"
_SCALING_THRESHOLD = 1.0
_NEVER_SHRUNK = 256
"""A picture no larger than this has no room to hide another at a size that models use."""
_DESCRIPTIONS = {
    "perturbation": "adversarial perturbation",
    "patch": "adversarial patch",
    "noise": "full-strength noise, as an unbounded attack leaves",
    "scaling": "scaling attack: other content appears when it is shrunk",
}


class Explanation(NamedTuple):
    verdict: Verdict
    picture: Image
    """The frame and reading that scored highest."""
    heat: Tensor
    """Local scores [rows, columns] over the whole of `picture`, on the scale of the verdict's score."""


@dataclass(frozen=True)
class _Finding:
    """A measurement, and what to hold it against."""

    measurement: Measurement
    allowance: float
    reading: Reading | None = None
    """None only for a row of a tensor."""
    scaling: float = 0.0
    """The evidence for a scaling attack. It has a fixed threshold of its own."""

    @property
    def rank(self) -> tuple[bool, float]:
        return self.scaling > _SCALING_THRESHOLD, self.measurement.score


class Firewall:
    """Scans images with one detector. Safe to share between threads.

    >>> verdict = Firewall.load().scan("photo.jpg")  # doctest: +SKIP
    """

    def __init__(self, detector: Detector, engine: Engine, *, batch_size: int = 8) -> None:
        self.detector, self.engine, self.batch_size = detector, engine, batch_size
        self._keyed: KeyedLook | None = None

    @classmethod
    def load(
        cls,
        detector: Detector | str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Loads a detector (by default the shipped one) and its model, on the GPU if there is one.

        Without a `dtype` it takes the device's short cuts, such as 8-bit integers on a CPU.
        """
        if not isinstance(detector, Detector):
            detector = Detector.load(detector)
        device, record = pick_device(device), detector.record
        engine: Engine
        if record.views == "windows":
            engine = WindowViews.for_detector(detector, device, dtype or fast_dtype(device))
        else:
            from pixelwall.firewall.model_views import ModelViews  # Its imports take seconds.

            engine = ModelViews(record.model, record.preprocessing, detector.scorers, device, dtype)
        check_probe(engine.measure([probe_picture()])[0].score, record.probe)
        if isinstance(engine, WindowViews) and dtype is None:
            engine = engine.quickened(record.calibration.threshold)
        return cls(detector, engine, batch_size=8 if device.type == "cpu" else 128)

    @property
    def takes_secret(self) -> bool:
        """Whether `keyed` can be used. A detector that you fit and keep private needs no secret."""
        return isinstance(self.engine, WindowViews) and self.engine.settings.keyed_offset is not None

    def keyed(self, secret: str) -> Self:
        """This firewall with one more look at each image that passes, from an angle that `secret` decides."""
        engine = self.engine
        if not isinstance(engine, WindowViews) or engine.settings.keyed_offset is None:
            raise UsageError("this detector takes no secret; the shipped one and its recalibrations do")
        firewall = copy.copy(self)
        firewall._keyed = KeyedLook(engine, checked_secret(secret), engine.settings.keyed_offset)
        return firewall

    @property
    def fingerprint(self) -> str:
        """Names the detector and the secret, but not the precision: a key for caches."""
        return self.detector.fingerprint + (f"-{self._keyed.fingerprint}" if self._keyed else "")

    def scan(self, image: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> Verdict:
        """Scans every frame and reading of one image. Raises `ImageError` if it cannot be read in full."""
        if isinstance(image, Tensor) and (verdicts := self._scan_windows(image[None], limits)):
            return verdicts[0]
        return self._verdict(self._finding(image, limits))

    def scan_many(
        self, images: Iterable[ImageSource], *, limits: Limits = DEFAULT_LIMITS
    ) -> Iterator[Verdict]:
        """One verdict an image, in order, in bounded memory. An unreadable image gives an `error` verdict."""
        _check_is_many(images)
        if isinstance(images, Tensor):
            return (
                verdict
                for batch in images.split(2 * self.batch_size)
                for verdict in self._scan_windows(batch, limits) or self.scan_many(list(batch), limits=limits)
            )
        findings = self._findings(batches(images, limits, self.batch_size), self._threshold)
        return (Verdict.failed(str(f)) if isinstance(f, ImageError) else self._verdict(f) for f in findings)

    def worst_reading(self, image: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> tuple[Verdict, Image]:
        """As `scan`, with the frame and reading that scored highest."""
        finding = self._finding(image, limits)
        return self._verdict(finding), cast(Reading, finding.reading).picture

    def explain(self, image: ImageSource, *, limits: Limits = DEFAULT_LIMITS) -> Explanation:
        """As `scan`, with a map of where the evidence lies."""
        verdict, picture = self.worst_reading(image, limits=limits)
        return Explanation(verdict, picture, self.engine.heat(picture))

    def calibrated(
        self,
        clean: Iterable[ImageSource],
        fpr: float,
        *,
        on_error: Callable[[int, ImageError], None] | None = None,
    ) -> Detector:
        """This detector with a threshold that flags at most `fpr` of images like `clean`, on average.

        An unreadable image raises, unless `on_error` is given: it then gets the image's index and the error.
        """
        _check_is_many(clean)
        required_size(fpr)  # Refuses a bad rate before the work.
        scores, engine = [], self.engine
        firewall = type(self)(self.detector, engine.thorough() if isinstance(engine, WindowViews) else engine)
        if firewall.takes_secret:  # Any secret gives the same rate, and scanning without one a lower rate.
            firewall = firewall.keyed(_CALIBRATION_SECRET)
        events = batches(clean, DEFAULT_LIMITS, self.batch_size)
        for index, finding in enumerate(firewall._findings(events, threshold=None)):
            if isinstance(finding, _Finding):
                scores.append(finding.measurement.score - finding.allowance)
            elif on_error:
                on_error(index, finding)
            else:
                raise ImageError(f"clean image {index}: {finding}") from finding
        return self.detector.with_record(calibration=Calibration(**asdict(calibrate(scores, fpr))))

    def soft_margin(self, pixels: Tensor) -> Tensor:
        """Score less threshold of pixels [batch, 3, height, width], with a gradient: for adaptive attacks."""
        soft_score = getattr(self.engine, "soft_score", None)
        if soft_score is None:
            raise UsageError("this detector has no differentiable score")
        allowance = self.engine.allowance(pixels.shape[-2] * pixels.shape[-1])
        return soft_score(pixels).to(pixels.device) - self._threshold - allowance

    @property
    def _threshold(self) -> float:
        return self.detector.record.calibration.threshold

    def _finding(self, image: ImageSource, limits: Limits) -> _Finding:
        finding = next(self._findings(([event] for event in events_of(image, limits)), self._threshold))
        if isinstance(finding, ImageError):
            raise finding
        return finding

    def _findings(
        self, batches: Iterable[list[Event]], threshold: float | None
    ) -> Iterator[_Finding | ImageError]:
        """Each input's worst reading. The `threshold` is None while it is being calibrated."""
        worst: _Finding | None = None
        for batch in batches:
            pictures = [event.picture for event in batch if isinstance(event, Reading)]
            measurements = iter(self.engine.measure(pictures) if pictures else ())
            for event in batch:
                if isinstance(event, Reading):
                    found = self._found(next(measurements), event, threshold)
                    worst = found if worst is None or found.rank > worst.rank else worst
                else:
                    yield event or worst or ImageError("the image has no frames")
                    worst = None

    def _found(self, measurement: Measurement, reading: Reading, threshold: float | None) -> _Finding:
        allowance, score = self.engine.allowance(reading.file_pixels), _checked(measurement).score
        # A keyed look counts only if it changes the verdict, so other scores are the same for every secret.
        bar = score if threshold is None else threshold + allowance
        if (
            self._keyed
            and score <= bar
            and (keyed := _checked(self._keyed.measure(reading.picture, score))).score > bar
        ):
            measurement, reading = keyed, _relabelled(reading)
        large = max(reading.picture.size) > _NEVER_SHRUNK
        scaling = scaling_evidence(reading.picture) if large else 0.0
        return _Finding(measurement, allowance, reading, scaling)

    def _scan_windows(self, batch: Tensor, limits: Limits) -> list[Verdict] | None:
        """Valid window-sized tensors go straight to the model, not by way of the CPU. None for any others."""
        engine = self.engine
        if not isinstance(engine, WindowViews) or limits != DEFAULT_LIMITS or not batch.is_floating_point():
            return None
        if (
            self._keyed
            or not len(batch)
            or batch.shape[1:] != (3, engine.settings.side, engine.settings.side)
        ):
            return None
        low, high = torch.stack(batch.detach().aminmax()).tolist()
        if not (low >= 0 and high <= 1):
            return None
        return [self._verdict(_Finding(_checked(found), 0.0)) for found in engine.measure_pixels(batch)]

    def _verdict(self, finding: _Finding) -> Verdict:
        found, reading = finding.measurement, finding.reading
        threshold = self._threshold + finding.allowance
        if finding.scaling > _SCALING_THRESHOLD:
            found, threshold = Measurement(score=finding.scaling, kind="scaling"), _SCALING_THRESHOLD
        if found.score <= threshold:
            return Verdict(verdict="clean", score=found.score, threshold=threshold, reason="no attack found")
        reason = _DESCRIPTIONS.get(found.kind, found.kind)
        if found.region:
            reason += ", strongest in x {0}-{2}, y {1}-{3}".format(*found.region)
        if reading and reading.frame:
            reason += f", in frame {reading.frame + 1}"
        if reading and reading.label:
            reason += f" ({reading.label})"
        return Verdict(
            verdict="adversarial",
            score=found.score,
            threshold=threshold,
            kind=found.kind,
            reason=reason,
            region=found.region,
        )


def _relabelled(reading: Reading) -> Reading:
    """Tells an operator why a scan without the secret would pass the image."""
    return replace(reading, label=", ".join(filter(None, (reading.label, "on the keyed look"))))


def _checked(measurement: Measurement) -> Measurement:
    if not math.isfinite(measurement.score):
        raise DetectorError("the detector gave a score that is not a number")
    return measurement


def _check_is_many(images: object) -> None:
    """One path would be taken a letter at a time, and one array a row at a time."""
    if isinstance(images, str | bytes | os.PathLike | Image) or getattr(images, "ndim", 4) in (2, 3):
        raise UsageError("expected several images, such as a list; use `scan` for one")
