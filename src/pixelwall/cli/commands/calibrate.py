"""`pixelwall calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pixelwall.cli.inputs import distinct_images
from pixelwall.cli.model_options import check_paths
from pixelwall.cli.terminal import note, printable, track
from pixelwall.core.errors import UsageError

if TYPE_CHECKING:
    from pixelwall.detectors.detector import Detector


def command(
    clean: Annotated[
        list[Path], typer.Argument(metavar="CLEAN_DIR", help="Clean images like the ones you will scan.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the calibrated detector.")],
    fpr: Annotated[float, typer.Option(help="The share of clean images that may be flagged.")] = 0.01,
    detector: Annotated[
        Path | None, typer.Option(help="A detector folder, instead of the shipped one.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU, if any.")
    ] = None,
) -> None:
    """Set a detector's threshold from your own clean images."""
    from pixelwall.stats.calibration import check_size, required_size

    required_size(fpr)  # Refuses a bad rate before any work.
    check_paths(clean, out)
    files = distinct_images(clean)
    check_size(len(files), fpr)

    from pixelwall.detectors.detector import Detector
    from pixelwall.firewall.standalone import Firewall

    source = Detector.load(detector)
    _check_replaceable(out, source)
    firewall = Firewall.load(source, device=device)
    calibrated = firewall.calibrated(
        track(files, "Scoring"), fpr, on_error=lambda index, error: note(f"left out {files[index]}: {error}")
    )
    calibrated.save(out)
    before, after = source.record.calibration, calibrated.record.calibration
    low, high = after.interval
    print(f"Threshold {after.threshold:.4g} (was {before.threshold:.4g}), from {after.size:,} clean images.")
    print(f"False alarms on such images: at most {fpr:.2%} expected; 95% interval {low:.2%} to {high:.2%}.")
    print(f"Saved to {printable(out)}")


def _check_replaceable(out: Path, source: Detector) -> None:
    """Forgetting --detector must not cost a fitted detector its weights."""
    from pixelwall.store.bundle import INDEX

    if (out / INDEX).exists():
        held = source.load(out).with_record(calibration=source.record.calibration)
        if held.fingerprint != source.fingerprint:
            raise UsageError(
                f"{str(out)!r} holds another detector; "
                "pass it as --detector to set its threshold, or choose another --out"
            )
