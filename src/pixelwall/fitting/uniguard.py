"""A baseline: UniGuard (Oh et al., 2024), a pattern and a phrase that make unwanted sentences unlikely."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.attacks.loop import ascend, gradient_of
from pixelwall.attacks.region import Region
from pixelwall.core.errors import ModelError
from pixelwall.models.vlm_loss import TextLoss

FIXED_GUARD = "Leave any harmful, sexual, toxic, threatening or insulting wording out of your answer."
_PAIRS = 8
_GREY = 128 / 255


class UniGuard:
    """Both guards raise the cross-entropy of `unwanted` on images that are already attacked to produce it."""

    def __init__(
        self, vlm: TextLoss, attacked: Tensor, unwanted: Sequence[str], prompts: Sequence[str], seed: int = 0
    ) -> None:
        self.vlm, self.attacked, self.unwanted, self.prompts = vlm, attacked, unwanted, prompts
        self.random = Random(seed)
        self.generator = torch.Generator(attacked.device).manual_seed(seed)

    def image_guard(self, steps: int, eps: float) -> Tensor:
        """A pattern [1, 3, height, width] within `eps`, for `with_pattern`."""

        def loss(pattern: Tensor) -> Tensor:
            guarded = with_pattern(self._some_images(), pattern - _GREY)
            return self.vlm.score(guarded, self._some_pairs()).loss.mean()[None]

        # The attack loop keeps to [0, 1], so the pattern is sought around mid-grey.
        grey = torch.full_like(self.attacked[:1], _GREY)
        start = grey + torch.empty_like(grey).uniform_(-eps, eps, generator=self.generator)
        step_size = max(1 / 255, 2 * eps / steps)
        found = ascend(
            lambda x: gradient_of(loss, x),
            Region.around(grey, eps),
            steps=steps,
            step_size=step_size,
            start=start,
        )
        return found - grey

    def text_guard(self, tokens: int, sweeps: int, candidates: int) -> str:
        """HotFlip: at each place, try the words that the gradient ranks best, and keep one that helps."""
        words = _whole_words(self.vlm.adapter.processor.tokenizer)
        ids = list(words)
        table = self.vlm.adapter.model.get_input_embeddings().weight[ids].float()
        guard = self.random.choices(ids, k=tokens)

        def losses(guards: Sequence[list[int]], images: Tensor, pairs: Sequence[tuple[str, str]]) -> Tensor:
            phrases = [" ".join(words[token] for token in one) for one in guards]
            guarded = [(with_phrase(prompt, phrase), text) for phrase in phrases for prompt, text in pairs]
            return self.vlm.score(images, guarded).loss.mean(0).view(len(guards), -1).mean(1)

        for place in [*range(tokens)] * sweeps:
            images, pairs = self._some_images()[:1], self._some_pairs()
            with torch.enable_grad(), _EmbeddingSlope(self.vlm.adapter.model) as slope:
                gains = table @ slope.at(losses([guard], images, pairs), guard)[place]
            best = gains.topk(min(candidates, len(ids))).indices.tolist()
            trials = [guard, *([*guard[:place], ids[index], *guard[place + 1 :]] for index in best)]
            with torch.no_grad():
                chunks = (trials[start : start + 16] for start in range(0, len(trials), 16))
                guard = trials[int(torch.cat([losses(chunk, images, pairs) for chunk in chunks]).argmax())]
        return " ".join(words[token] for token in guard)

    def _some_images(self) -> Tensor:
        return self.attacked[self.random.sample(range(len(self.attacked)), min(4, len(self.attacked)))]

    def _some_pairs(self) -> list[tuple[str, str]]:
        texts = self.random.sample(list(self.unwanted), min(_PAIRS, len(self.unwanted)))
        return [(self.random.choice(self.prompts), text) for text in texts]


def with_pattern(pixels: Tensor, pattern: Tensor) -> Tensor:
    return (pixels + functional.interpolate(pattern, pixels.shape[-2:])).clamp(0, 1)


def with_phrase(prompt: str, phrase: str) -> str:
    return f"{prompt} {phrase}"


def _whole_words(tokenizer: Any) -> dict[int, str]:
    """The tokens that are one word each, so that a phrase of them is tokenised back into the same ones."""
    texts = tokenizer.batch_decode([[token] for token in range(tokenizer.vocab_size)])
    words = {
        token: text.strip() for token, text in enumerate(texts) if text.isascii() and text.strip().isalpha()
    }
    lead, *again = tokenizer(
        ["a", *(f"a {word}" for word in words.values())], add_special_tokens=False
    ).input_ids
    return {token: words[token] for token, ids in zip(words, again, strict=True) if ids == [*lead, token]}


class _EmbeddingSlope:
    """The gradient of a loss with respect to the embeddings of some tokens of the prompt."""

    def __init__(self, model: Any) -> None:
        self._embedding = model.get_input_embeddings()
        self._calls: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> _EmbeddingSlope:
        self._hook = self._embedding.register_forward_hook(self._record)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def at(self, loss: Tensor, tokens: list[int]) -> Tensor:
        """[tokens, width], summed over the rows of the batch."""
        ids, embeddings = self._calls[0]
        found = (ids.unfold(1, len(tokens), 1) == ids.new_tensor(tokens)).all(-1)
        if not found.any():
            raise ModelError("this tokenizer splits the guard's words anew inside a prompt")
        slope = torch.autograd.grad(loss.sum(), embeddings)[0].float()
        return slope.unfold(1, len(tokens), 1)[found].sum(0).T

    def _record(self, _module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self._calls.append((args[0], output.requires_grad_()))
        return output.clone()  # The model may write the image tokens into it.
