"""A VLM's loss on chosen answers, as a differentiable function of the image."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms.functional import to_pil_image

from pixelwall.core.errors import ModelError
from pixelwall.models.adapter import Adapter
from pixelwall.models.loading import load_model
from pixelwall.models.preprocessing import with_changes
from pixelwall.models.vlm_families import Vlm

_IGNORED = -100
_PLAIN, _PLAIN_TOKENS = "pixelwall_plain", 1024
"""Gradients through plain attention keep its maps, which is too much memory for longer views."""


class Scores(NamedTuple):
    """Both are [images, pairs], and differentiable."""

    loss: Tensor
    """Teacher-forced cross-entropy, averaged over the answer's tokens."""
    margin: Tensor
    """The least lead of an answer token over its best rival. If positive, greedy decoding says it."""


class TextLoss:
    """Scores (prompt, answer) pairs on pixels [B,3,H,W] in [0,1], and generates answers."""

    def __init__(self, adapter: Adapter) -> None:
        if not isinstance(adapter.family, Vlm):
            raise ModelError(f"{adapter.name} has no language model")
        self.adapter = self._smooth = adapter
        self._family, self._tokenizer = adapter.family, adapter.processor.tokenizer
        if adapter.preprocessing.get("do_image_splitting") is False:
            # Even for one view it first enlarges the image to tiling size, which only costs time.
            self._smooth = _reconfigured(adapter, do_resize=False)
        self._has_encoder = adapter.model.config.get_text_config().is_encoder_decoder
        self._prompts: dict[tuple[str, int, int], dict[str, Tensor]] = {}

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer(text).input_ids)

    def score(self, pixels: Tensor, pairs: Sequence[tuple[str, str]]) -> Scores:
        """One pass of the language model over every pair and image; the vision tower sees each image once."""
        images = self._smooth.inputs(pixels)
        text, labels = self._text_inputs(pairs, pixels)
        text = {
            name: value.to(pixels.device).repeat_interleave(len(pixels), dim=0)
            for name, value in text.items()
        }
        labels = labels.to(pixels.device).repeat_interleave(len(pixels), dim=0)
        repeated = {name: torch.cat([value] * len(pairs)) for name, value in images.items()}
        length = labels.shape[1]
        with self._shared_tower(len(pairs)):
            if self._has_encoder:
                logits = self.adapter.model(**repeated, **text, labels=labels).logits
            else:
                output = self.adapter.model(**repeated, **text, use_cache=False, logits_to_keep=length + 1)
                logits = output.logits[:, -length - 1 : -1]
        logits, counted, index = logits.float(), labels != _IGNORED, labels.clamp_min(0)[..., None]
        own = logits.gather(2, index)[..., 0]
        loss = ((logits.logsumexp(dim=2) - own) * counted).sum(dim=1) / counted.sum(dim=1)
        lead = own - logits.scatter(2, index, -torch.inf).amax(dim=2)
        margin = lead.masked_fill(~counted, torch.inf).amin(dim=1)
        return Scores(loss.view(len(pairs), -1).T, margin.view(len(pairs), -1).T)

    def generate(self, pixels: Tensor, prompt: str, max_tokens: int = 32) -> list[str]:
        """Greedy answers, from 8-bit pictures and the model's own preprocessing."""
        return self.answers(self.inputs(pixels, prompt), max_tokens)

    def inputs(self, pixels: Tensor, prompt: str) -> dict[str, Any]:
        pictures = [to_pil_image(image) for image in (pixels * 255).round().to("cpu", torch.uint8)]
        return self.adapter.inputs(pictures, prompt)

    @torch.no_grad()
    def answers(self, inputs: dict[str, Any], max_tokens: int) -> list[str]:
        ids = self.adapter.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, num_beams=1)
        new = ids if self._has_encoder else ids[:, inputs["input_ids"].shape[1] :]
        return [answer.strip() for answer in self._tokenizer.batch_decode(new, skip_special_tokens=True)]

    def _text_inputs(
        self, pairs: Sequence[tuple[str, str]], pixels: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The model's text arguments and the answers' tokens, one row a pair, aligned at their ends."""
        rows, answers = [], []
        for prompt, answer in pairs:
            row = dict(self._prompt_inputs(prompt, *pixels.shape[2:]))
            if (
                not self._has_encoder
                and not self._family.prompt(self.adapter.processor, prompt)[-1:].isspace()
            ):
                answer = f" {answer}"
            ids = torch.tensor(self._tokenizer(answer, add_special_tokens=self._has_encoder).input_ids)
            if not self._has_encoder:
                tails = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                for name in row.keys() - {"qformer_input_ids", "qformer_attention_mask"}:
                    row[name] = torch.cat([row[name], tails.get(name, torch.zeros_like(ids))])
            rows.append(row)
            answers.append(ids)
        side = "right" if self._has_encoder else "left"
        inputs = {
            name: pad_sequence(
                [row[name] for row in rows],
                batch_first=True,
                padding_value=(self._tokenizer.pad_token_id or 0) if name == "input_ids" else 0,
                padding_side="right" if name.startswith("qformer") else side,
            )
            for name in rows[0]
        }
        return inputs, pad_sequence(answers, batch_first=True, padding_value=_IGNORED, padding_side=side)

    def _prompt_inputs(self, prompt: str, height: int, width: int) -> dict[str, Tensor]:
        """The prompt's tokens, which depend on the picture's size but not on its content."""
        if (key := (prompt, height, width)) not in self._prompts:
            blank = [Image.new("RGB", (width, height))]
            inputs, of_image = self._smooth.inputs(blank, prompt), self._smooth.inputs(blank)
            self._prompts[key] = {name: inputs[name][0].cpu() for name in inputs.keys() - of_image.keys()}
        return self._prompts[key]

    @contextmanager
    def _shared_tower(self, copies: int) -> Iterator[None]:
        """Within this, the model encodes only the first of `copies` identical image batches."""
        base = self._family.base
        if copies == 1 or self._family.projector_needs_text:
            yield
            return
        encode = base.get_image_features

        def first(value: Any) -> Any:
            return value[: len(value) // copies] if isinstance(value, Tensor) else value

        def encode_once(*args: Any, **kwargs: Any) -> Any:
            output = copy.copy(
                encode(*map(first, args), **{name: first(each) for name, each in kwargs.items()})
            )
            tokens = output.pooler_output
            output.pooler_output = (
                torch.cat([tokens] * copies) if isinstance(tokens, Tensor) else tokens * copies
            )
            return output

        base.get_image_features = encode_once
        try:
            yield
        finally:
            del base.get_image_features


def _reconfigured(adapter: Adapter, **changes: Any) -> Adapter:
    return Adapter(
        adapter.family, with_changes(adapter.preprocessing, changes), adapter.name, adapter.revision
    )


def _unfuse(tower: Any) -> None:
    """In bfloat16 on a CPU, two plain products take under half the fused kernel's time, forwards and back."""
    from transformers import AttentionInterface, AttentionMaskInterface

    fused = AttentionInterface()["sdpa"]

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        if attention_mask is not None or query.shape != key.shape or query.shape[2] > _PLAIN_TOKENS:
            return fused(module, query, key, value, attention_mask, **options)
        views = zip(query * (options.get("scaling") or query.shape[3] ** -0.5), key, value, strict=True)
        return torch.stack([((q @ k.mT).softmax(-1) @ v).transpose(0, 1) for q, k, v in views]), None

    AttentionInterface.register(_PLAIN, attend)
    AttentionMaskInterface.register(_PLAIN, AttentionMaskInterface()["sdpa"])
    tower.set_attn_implementation(_PLAIN)


def load_text_loss(
    name: str,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    tiles: bool = False,
) -> TextLoss:
    """Load a VLM. Without `tiles`, one that cuts images up, as SmolVLM does, is run on a single view."""
    adapter = load_model(name, device=device, dtype=dtype)
    if not tiles and adapter.preprocessing.get("do_image_splitting"):
        adapter = _reconfigured(adapter, do_image_splitting=False)
    loss = TextLoss(adapter)  # Refuses a model that is no VLM.
    if not tiles and (adapter.device.type, adapter.dtype) == ("cpu", torch.bfloat16):
        _unfuse(adapter.family.tower)
    return loss
