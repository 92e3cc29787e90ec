"""Trains gates, or for comparison the whole model, to give the clean twin's output on an attacked image."""

import copy
from collections.abc import Callable
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from pixelwall.core.errors import UsageError
from pixelwall.core.settings import Settings
from pixelwall.detectors.diagnoser import Diagnoser
from pixelwall.detectors.gates import Gates, GatesConfig
from pixelwall.fitting.gating.examples import Examples, batch_size
from pixelwall.fitting.gating.heads import Inspected
from pixelwall.fitting.observer import Observer
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention_edits import EditedAttention
from pixelwall.models.surrogates import Surrogate
from pixelwall.models.vit import last_block, network_of

Routing = Literal["diagnosed", "single", "shuffled"]

_CLEAN_SHARE = 1 / 8
"""Of each batch of gate training, so that a false alarm does little harm."""


class GateSettings(Settings):
    first_block: NonNegativeInt = 0
    """Counted from zero; every later block is gated too. The paper's is 6."""
    reads_tokens: bool = True
    """False gives the paper's gate, which sees only the attention map."""
    epochs: PositiveFloat = 5
    """Of one gate for all behaviours, which every behaviour's own gate then starts from."""
    own_epochs: float = Field(default=1, ge=0)
    """Of each behaviour's own gate."""
    batch: PositiveInt | None = None
    """By default 8 on a CPU and 32 on a GPU."""
    learning_rate: PositiveFloat = 3e-3
    answer_weight: float = Field(default=0.15, ge=0)
    """Of the divergence from the clean twin's class probabilities, beside the distance of features."""


class GateTrainer:
    def __init__(self, adapter: Adapter, examples: Examples, seen: Inspected, observer: Observer) -> None:
        self.adapter, self.examples, self.seen, self.observer = adapter, examples, seen, observer
        self.network = network_of(adapter)
        self.targets = _clean_outputs(self.network, examples)

    def single_gate(self, diagnoser: Diagnoser, settings: GateSettings) -> Gates:
        """Gates that are the same for every behaviour."""
        last = last_block(self.adapter.family)
        config = GatesConfig(
            diagnoser=diagnoser.config,
            blocks=tuple(range(settings.first_block, last + 1)),
            heads=self.seen.clean.attention[last].shape[1],
            tokens=self.seen.clean.tokens,
            reads_tokens=settings.reads_tokens,
        )
        gates = Gates(config).to(self.adapter.device)
        gates.diagnoser = diagnoser
        return self._trained(gates, None, settings, settings.epochs, settings.learning_rate)

    def own_gates(self, single: Gates, settings: GateSettings, routing: Routing = "diagnosed") -> Gates:
        """Trains on from `single`. The controls route by `shuffled` clusters, or keep a `single` gate."""
        labels = single.diagnoser(self.seen.attacked.summaries[single.config.diagnoser.block])
        if routing == "shuffled":
            labels = labels[torch.randperm(len(labels), device=labels.device)]
        routes = None if routing == "single" else single.routes(labels)
        rate = settings.learning_rate / 4
        return self._trained(copy.deepcopy(single), routes, settings, settings.own_epochs, rate)

    def _trained(
        self, gates: Gates, routes: Tensor | None, settings: GateSettings, epochs: float, rate: float
    ) -> Gates:
        """Without `routes`, the mean of the behaviours' weights is trained, and then given to each."""
        device, count = self.adapter.device, len(gates.config.diagnoser.behaviours)
        taken = (
            torch.full((len(self.examples), count), 1 / count, device=device) if routes is None else routes
        )

        def loss(rows: Tensor) -> Tensor:
            pixels = _mixed(self.examples, rows, _CLEAN_SHARE)
            with EditedAttention(self.adapter.family, gates.config.blocks, gates.edit(taken[rows])):
                output = self.network(pixels)
            summaries, tokens, logits = self.targets
            distance = _cosine_distance(output.summary, summaries[rows]) / 2
            distance += _cosine_distance(output.tokens, tokens[rows].float())
            if output.logits is None or logits is None:
                return distance
            return distance + settings.answer_weight * _divergence(output.logits, logits[rows])

        batches = _batches(torch.arange(len(self.examples), device=device), settings.batch, epochs)
        _descend(gates.per_block, loss, batches, rate, self.observer, "Training gates")
        for weights in gates.per_block.parameters() if routes is None else ():
            weights.copy_(weights.mean(0))
        return gates


def fine_tuned(network: Surrogate, examples: Examples, epochs: float, observer: Observer) -> nn.Module:
    """The paper's baseline: a copy of the whole classifier, trained on clean, FGSM and PGD images.

    Its labels are the frozen model's probabilities on the clean twin, to spare classes with no picture.
    """
    if (labels := _clean_outputs(network, examples)[2]) is None:
        raise UsageError(f"fine-tuning needs a classifier, and {network.name} has no head")
    student = copy.deepcopy(network)
    student.model.float()
    chosen = [row for row, method in enumerate(examples.methods) if method in ("fgsm", "pgd")]
    rows = torch.tensor(chosen or range(len(examples)), device=network.device)

    def loss(rows: Tensor) -> Tensor:
        with torch.autocast(network.device.type, torch.bfloat16, enabled=network.dtype == torch.bfloat16):
            logits = student.logits(_mixed(examples, rows, 1 / 4))
        return _divergence(logits, labels[rows])

    batches = _batches(rows, None, epochs)
    _descend(student.model, loss, batches, 3e-5, observer, "Fine-tuning")
    return student.model


@torch.no_grad()
def _clean_outputs(network: Surrogate, examples: Examples) -> tuple[Tensor, Tensor, Tensor | None]:
    """Class tokens, patch tokens and logits. The patch tokens are halved, being most of the memory."""
    outputs = (network(batch / 255) for batch in examples.clean.split(batch_size(network.device)))
    kept: list[tuple[Any, ...]] = [
        (each.summary.clone(), each.tokens.bfloat16(), each.logits) for each in outputs
    ]
    summaries, tokens, logits = zip(*kept, strict=True)
    return torch.cat(summaries), torch.cat(tokens), torch.cat(logits) if network.has_head else None


def _mixed(examples: Examples, rows: Tensor, clean_share: float) -> Tensor:
    count = round(clean_share * len(rows))
    return torch.cat([examples.clean[rows[:count]], examples.attacked[rows[count:]]]) / 255


def _batches(rows: Tensor, size: int | None, epochs: float) -> Tensor:
    """[steps, size], going through `rows` in a new order each epoch."""
    size = size or min(32, batch_size(rows.device))
    steps = round(epochs * len(rows) / size)
    orders = [torch.randperm(len(rows), device=rows.device) for _ in range(steps * size // len(rows) + 1)]
    return rows[torch.cat(orders)[: steps * size]].view(steps, size)


@torch.enable_grad()
def _descend(
    module: nn.Module,
    loss: Callable[[Tensor], Tensor],
    batches: Tensor,
    rate: float,
    observer: Observer,
    what: str,
) -> None:
    parameters = list(module.requires_grad_().parameters())
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    warm = max(1, len(batches) // 12)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, 1 - step / max(1, len(batches)))
    )
    for rows in observer.track(batches, what, len(batches)):
        loss(rows).backward()
        nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    module.requires_grad_(False)


def _cosine_distance(ours: Tensor, theirs: Tensor) -> Tensor:
    return 1 - functional.cosine_similarity(ours, theirs, dim=-1).mean()


def _divergence(logits: Tensor, theirs: Tensor) -> Tensor:
    return functional.kl_div(logits.log_softmax(1), theirs.softmax(1), reduction="batchmean")
