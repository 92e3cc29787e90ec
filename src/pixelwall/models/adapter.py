"""One way to read image tokens from any supported model."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from pixelwall.core.errors import ModelError
from pixelwall.models.attention import PROBE_PREFIX, probe_attention
from pixelwall.models.families import Family, HookPoint, Inputs, Views
from pixelwall.models.preprocessing import Pictures, Preprocessing, build_processor, run_processor
from pixelwall.models.tap import Tap
from pixelwall.models.vlm_families import Vlm

Activations = dict[str, Tensor]
"""One image's tokens at each layer, [views, tokens, width], in the model's own order and precision."""

PROMPT = "Describe this image."
"""The paper's. It only matters where a layer can see text."""


class _Finished(Exception):
    """Leaves the model once the last layer wanted has run."""


class Adapter:
    """A model with its preprocessing. Get one from `load_model`. Safe to use from several threads."""

    def __init__(
        self, family: Family, preprocessing: Preprocessing, name: str, revision: str | None = None
    ) -> None:
        self.family, self.preprocessing, self.name, self.revision = family, preprocessing, name, revision
        self.model = family.model
        self.image_processor = build_processor(preprocessing)

    @property
    def device(self) -> torch.device:
        return next(self.family.tower.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.family.tower.parameters()).dtype

    @property
    def layers(self) -> tuple[str, ...]:
        """Every friendly name."""
        return tuple(self.family.points)

    def module(self, layer: str) -> nn.Module:
        return self.family.point(layer).module

    @cached_property
    def processor(self) -> Any:
        """The model's text and image processor, with this adapter's preprocessing."""
        from transformers import AutoProcessor

        try:
            processor = AutoProcessor.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the tokenizer of {self.name}: {error}") from error
        processor.image_processor = self.image_processor
        if isinstance(self.family, Vlm):
            self.family.fit_processor(processor)
        return processor

    def inputs(self, pictures: Pictures, prompt: str | None = None) -> dict[str, Any]:
        """The model's arguments, one picture a row. With a prompt they are ready for `generate`."""
        if prompt is None:
            made = run_processor(self.image_processor, pictures)
        elif isinstance(self.family, Vlm):
            if (token := str(getattr(self.processor, "image_token", ""))) and token in prompt:
                raise ModelError(f"leave {token} out of the prompt: the image is put in for you")
            text = [self.family.prompt(self.processor, prompt)] * len(pictures)
            made = run_processor(self.processor, pictures, text=text, padding=True, padding_side="left")
        else:
            raise ModelError(f"{self.name} has no language model to give a prompt to")
        return {
            name: value.to(self.device, self.dtype if value.is_floating_point() else None)
            for name, value in made.items()
            if isinstance(value, Tensor)
        }

    def activations(
        self, pictures: Pictures, layers: Sequence[str], *, max_views: int | None = None, seed: int = 0
    ) -> list[Activations]:
        """Each picture's image tokens. The model runs only as far as the last of `layers`.

        Gradients flow back to a tensor of pixels unless they are switched off. `max_views` keeps
        the view of the whole picture and tiles drawn by `seed`; the others are not run.
        """
        probes = [layer for layer in layers if layer.startswith(PROBE_PREFIX)]
        points = [self.family.point(layer) for layer in layers if layer not in probes]
        if len(pictures) > 1 and (probes or max_views):
            singly = (pictures[index : index + 1] for index in range(len(pictures)))
            return [self.activations(one, layers, max_views=max_views, seed=seed)[0] for one in singly]
        if probes:
            return [self._with_probes(pictures, probes, points)]
        if self._needs_text(points):
            inputs: Inputs = self.inputs(pictures, PROMPT)
        else:
            inputs = self.inputs(pictures)
            inputs = self.family.keep_views(inputs, max_views, seed) if max_views else inputs
        return self._by_picture(self.read(inputs, points), inputs, len(pictures))

    def encoder(self, layer: str) -> Callable[[Tensor], Tensor]:
        """A differentiable map from pixels [batch, 3, height, width] to tokens [batch, tokens, width]."""
        self.family.point(layer)
        return lambda pixels: torch.stack(
            [one[layer].flatten(0, 1) for one in self.activations(pixels, [layer])]
        )

    def read(self, inputs: Inputs, points: Sequence[HookPoint]) -> dict[str, Views]:
        """Every view's image tokens, from arguments that are already prepared."""
        found: dict[str, Views] = {}

        def stop(views: dict[str, Views]) -> NoReturn:
            found.update(views)
            raise _Finished

        with contextlib.suppress(_Finished), Tap(self.family, points, inputs, stop):
            if "input_ids" in inputs:
                self.model(**inputs)
            else:
                self.family.encode_images(inputs)
        return found

    def _needs_text(self, points: Sequence[HookPoint]) -> bool:
        stages = {point.stage for point in points}
        return "language" in stages or ("projector" in stages and self.family.projector_needs_text)

    def _by_picture(self, found: dict[str, Views], inputs: Inputs, count: int) -> list[Activations]:
        rows = self.family.rows(inputs)
        if len(set(rows)) != count:
            raise ModelError("the model takes a picture of exactly its mean colour for padding, and skips it")
        pictures = []
        for row in range(count):
            span = slice(rows.index(row), rows.index(row) + rows.count(row))
            pictures.append(
                {
                    name: views[span] if isinstance(views, Tensor) else torch.stack(list(views[span]))
                    for name, views in found.items()
                }
            )
        return pictures

    def _with_probes(self, picture: Pictures, probes: list[str], points: list[HookPoint]) -> Activations:
        """Layers that cannot see the question are read on the way to its first answer."""
        result: Activations = {}
        if self._needs_text(points):
            result, points = self.activations(picture, [point.name for point in points])[0], []
        for probe in probes:
            inputs = self.inputs(picture, f"Question: {probe.removeprefix(PROBE_PREFIX)} Short answer:")
            found: dict[str, Views] = {}
            with Tap(self.family, points, inputs, found.update):
                result[probe] = probe_attention(self.family, inputs)
            result, points = result | self._by_picture(found, inputs, 1)[0], []
        return result
