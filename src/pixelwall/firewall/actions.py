"""What `protect` can do with a flagged image besides stopping the call: log it, or repair it."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from PIL.Image import Image

from pixelwall.core.errors import AdversarialImageError
from pixelwall.detectors.detector import Detector
from pixelwall.firewall.protect import Guard
from pixelwall.firewall.repairer import shrink_factors
from pixelwall.models.calls import Call
from pixelwall.models.editing import with_edited_views
from pixelwall.models.families import Inputs, Views
from pixelwall.repair import regions
from pixelwall.repair.base import ModelRepair, PixelRepair
from pixelwall.repair.methods import load_repair, model_repair

log = logging.getLogger("pixelwall")


class LoggingGuard(Guard):
    """Lets every call through, and warns of flagged rows."""

    def _judge(self, inputs: Inputs, found: dict[str, Views]) -> None:
        try:
            super()._judge(inputs, found)
        except AdversarialImageError as error:
            log.warning("%s", error)


class RepairingGuard(Guard):
    """Runs a call again with its flagged rows repaired, and stops it only if one is still flagged."""

    def __init__(
        self,
        model: Any,
        detector: Detector,
        processor: Any = None,
        method: str | PixelRepair | ModelRepair | None = None,
        purify: bool = False,
    ) -> None:
        super().__init__(model, detector, processor)
        device = self.adapter.device
        if method is None or isinstance(method, str):
            method = (model_repair(method, detector, device) if method else None) or load_repair(
                method, detector, device
            )
        self.method, self.purify = method, purify

    @property
    def repaired(self) -> tuple[int, ...]:
        """The batch rows that were repaired in this thread's latest call."""
        return getattr(self._local, "repaired", ())

    def handle(self, call: Call) -> Any:
        self._local.repaired = ()
        if (streamer := call.inputs.get("streamer")) is not None:
            call = replace(call, inputs={**call.inputs, "streamer": _PromptOnce(streamer)})
        if self.purify and self._begin(call.inputs):
            return self._mend(call, set(self.adapter.family.rows(call.inputs)))
        return self._scanned(call, partial(self._mend, call))

    def _scanned(self, call: Call, if_flagged: Callable[[Collection[int]], Any]) -> Any:
        """The call's result or, if it is stopped and can run again, what `if_flagged` makes of the rows."""
        try:
            return super().handle(call)
        except AdversarialImageError as error:
            if self._spoils_cache(call):
                raise
            flagged = error.indices
        return if_flagged(flagged)

    def _mend(self, call: Call, rows: Collection[int]) -> Any:
        self._local.repaired = tuple(sorted(rows))
        if isinstance(self.method, ModelRepair):
            # The pixels stay as they are, so another scan could only flag them again.
            with self.method.attached(self.adapter, _restarted(call).inputs, rows):
                return call.proceed(call.inputs)
        call = self._with_repaired(call, rows, self.method, attempt=0)
        return self._scanned(call, partial(self._mend_smaller, call, self.method))

    def _mend_smaller(self, call: Call, method: PixelRepair, rows: Collection[int]) -> Any:
        """The last attempt: the processor may have enlarged the picture, and the attack with it."""
        return super().handle(self._with_repaired(call, rows, method, attempt=-1))

    def _with_repaired(self, call: Call, rows: Collection[int], method: PixelRepair, attempt: int) -> Call:
        adapter, edit = self.adapter, partial(self._repaired_view, method, attempt)
        inputs = with_edited_views(adapter.family, adapter.preprocessing, call.inputs, rows, edit)
        return replace(_restarted(call), inputs=inputs)

    def _repaired_view(self, method: PixelRepair, attempt: int, view: Image) -> Image:
        return regions.repaired(view, method, self.adapter.device, shrink=shrink_factors(view.size)[attempt])

    def _spoils_cache(self, call: Call) -> bool:
        """Whether the stopped run has already written the attack into a cache that the caller holds."""
        late = any(point.stage == "language" for point in self._points)
        return late and call.inputs.get("past_key_values") is not None


class _PromptOnce:
    """`generate` gives its streamer the prompt first. Given twice, it would pass for part of the answer."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.started, self.skip = streamer, False, False

    def put(self, tokens: Any) -> None:
        if not self.skip:
            self.streamer.put(tokens)
        self.started, self.skip = True, False

    def end(self) -> None:
        self.streamer.end()


def _restarted(call: Call) -> Call:
    if isinstance(streamer := call.inputs.get("streamer"), _PromptOnce):
        streamer.skip = streamer.started
    return call
