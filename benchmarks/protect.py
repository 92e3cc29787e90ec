"""What `protect` adds to the time to first token, and its verdicts inside `generate`.

    python -m benchmarks.protect DETECTOR CLEAN_IMAGE [--repeats 20] [--images PATH...]

The guard's own time is measured directly, as the time in a call less the model's, since that is finer than
the noise between whole calls. Whole calls with and without it are timed too, in turns.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.clock import now
from pixelwall import AdversarialImageError, load_image, protect
from pixelwall.detectors.detector import Detector
from pixelwall.firewall.protect import Guard
from pixelwall.models.adapter import PROMPT
from pixelwall.models.calls import Call
from pixelwall.models.loading import load_model
from pixelwall.models.tap import Tap


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, 0.0

    def around(self, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = now(self.device)
            result = function(*args)
            self.seconds += sign * (now(self.device) - start)
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", type=Path)
    parser.add_argument("clean", type=Path)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--images", type=Path, nargs="*", default=[], help="also give a verdict on these")
    args = parser.parse_args()
    detector = Detector.load(args.detector)
    record = detector.record
    adapter = load_model(record.model.id, revision=record.model.revision, preprocessing=record.preprocessing)
    guard, watch, handle = protect(adapter.model, detector), Stopwatch(adapter.device), Guard.handle

    def first_token(inputs: dict[str, Any]) -> torch.Tensor:
        options = {
            "max_new_tokens": 1,
            "do_sample": False,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        return adapter.model.generate(**inputs, **options).logits[0].cpu()

    def timed_handle(self: Guard, call: Call) -> Any:
        return watch.around(handle)(self, Call(call.inputs, call.generating, watch.around(call.proceed, -1)))

    inputs = adapter.inputs([load_image(args.clean)], PROMPT)
    times: dict[str, list[float]] = {"plain": [], "protected": [], "the guard's own": []}
    with (
        mock.patch.object(Guard, "handle", timed_handle),
        mock.patch.object(Tap, "_record", watch.around(Tap._record)),
    ):
        for turn in range(args.repeats):
            logits, watch.seconds = [], 0.0
            for name, block in [("plain", nullcontext()), ("protected", guard)][:: 1 if turn % 2 else -1]:
                with block:
                    start = now(adapter.device)
                    logits.append(first_token(inputs))
                    times[name].append(now(adapter.device) - start)
            times["the guard's own"].append(watch.seconds)
            if not torch.equal(*logits):
                raise SystemExit("the guard changed the logits")
    if args.repeats:
        print(
            f"{len(adapter.family.rows(inputs))} views, {torch.get_num_threads()} threads, identical logits"
        )
        for name, values in times.items():
            median = statistics.median(values)
            print(
                f"{name}: {1000 * median:.1f} ms, {median / statistics.median(times['plain']):.2%} of plain"
            )
    for path in args.images:
        verdict = "passed"
        try:
            with guard:
                first_token(adapter.inputs([load_image(path)], PROMPT))
        except AdversarialImageError:
            verdict = "stopped"
        print(f"{path}: {verdict}, score {guard.scores[0]:.2f}, threshold {record.calibration.threshold:.2f}")


if __name__ == "__main__":
    main()
