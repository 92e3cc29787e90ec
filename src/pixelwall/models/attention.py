"""The language model's attention on an image while it answers an unrelated question, as PIP reads it."""

import threading
from typing import Any

import torch
from torch import Tensor

from pixelwall.models.families import Inputs

PROBE_PREFIX = "probe:"
"""A layer name such as `probe:Is there a clock?` stands for this attention."""

_SWITCHING = threading.Lock()


@torch.no_grad()
def probe_attention(family: Any, inputs: Inputs) -> Tensor:
    """[1, image tokens, layers x heads] for one prompt, with the first generated token as the query."""
    language = family.base.get_submodule(family.language_path)
    with _SWITCHING:
        # Fused attention keeps no map.
        usual = language.config._attn_implementation
        language.set_attn_implementation("eager")
        try:
            answer = family.model.generate(
                **inputs,
                min_new_tokens=2,
                max_new_tokens=2,
                do_sample=False,
                num_beams=1,
                output_attentions=True,
                return_dict_in_generate=True,
            )
        finally:
            language.set_attn_implementation(usual)
    maps = (answer.cross_attentions if "cross_attentions" in answer else answer.attentions)[1]
    places = family.placeholders(inputs)[0].nonzero()[:, 0]
    return torch.cat([layer[0, :, -1, places] for layer in maps]).mT[None].float()
