"""The firewall as a guardrail in LiteLLM's proxy."""

from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.types.guardrails import GuardrailEventHooks
from litellm.types.utils import all_litellm_params

from pixelwall.serving.bodies import check_depth
from pixelwall.serving.config import Config
from pixelwall.serving.gate import Gate, detector_failed
from pixelwall.serving.refusals import Cause, Refusal
from pixelwall.serving.telemetry import Visit
from pixelwall.serving.wire import find_images

_CALLS = ("completion", "text_completion", "embedding", "embeddings", "responses", "anthropic_messages")
_CALL_TYPES = {prefix + call for call in _CALLS for prefix in ("", "a")}

_CAN_HOLD_MESSAGES = {
    "fallbacks",
    "model_list",
    "prompt_variables",
    "user_continue_message",
    "assistant_continue_message",
}
_LITELLM_FIELDS = {*all_litellm_params, "extra_headers", "organization"} - _CAN_HOLD_MESSAGES
"""What LiteLLM keeps in a request for its own use."""


class PixelwallGuardrail(CustomGuardrail):
    """Takes its settings from the `pixelwall` mapping in `litellm_params`, and from `PIXELWALL_*` variables.

    It must not define `apply_guardrail`: LiteLLM would then hand it only the parts that it extracts itself.
    """

    def __init__(
        self, pixelwall: dict[str, Any] | None = None, gate: Gate | None = None, **options: Any
    ) -> None:
        # In any other mode the model would have the image before the verdict.
        options = {"event_hook": "pre_call", "default_on": True} | options
        super().__init__(**options | {"supported_event_hooks": [GuardrailEventHooks.pre_call]})
        self.gate = gate or Gate.load(Config.from_env(**pixelwall or {}))

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        visit = Visit(call_type, "anthropic" if "anthropic" in call_type else "openai")
        try:
            await self._inspect(data, call_type, visit)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else detector_failed(error, visit)
            self.gate.telemetry.record(visit, refusal)
            raise HTTPException(refusal.status, str(refusal)) from None
        self.gate.telemetry.record(visit, "forwarded")
        return data

    async def _inspect(self, data: dict[str, Any], call_type: str, visit: Visit) -> None:
        if call_type not in _CALL_TYPES and call_type not in self.gate.config.allow_field:
            raise Refusal(Cause.UNSUPPORTED, f"The image firewall cannot scan {call_type} calls.")
        # A shallow copy: the slots lie in lists and objects that it shares with `data`.
        body = {key: value for key, value in data.items() if key not in _LITELLM_FIELDS}
        for key in ("fallbacks", "content_policy_fallbacks", "context_window_fallbacks"):
            if isinstance(body.get(key), list) and all(isinstance(model, str) for model in body[key]):
                del body[key]
        check_depth(body, self.gate.config.max_depth)
        if slots := find_images(body, self.gate.config):
            await self.gate.clear(slots, sum(len(slot.source) for slot in slots), visit)
