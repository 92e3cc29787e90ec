"""The two MLPs on the class token: the detector, and the diagnoser with the clusters that it learns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pixelwall.detectors.cls import ClsScorer, HeadConfig, TokenHead
from pixelwall.detectors.diagnoser import Behaviour, Diagnoser, DiagnoserConfig
from pixelwall.diagnosis.behaviours import disruptions, harmless_level, name_of, summarised
from pixelwall.fitting.gating.examples import Examples, batch_size
from pixelwall.models.adapter import Adapter
from pixelwall.models.vit import Inspection, inspect, last_block, network_of

COMPONENTS = 32
_STEPS, _BATCH, _DROPOUT = 400, 512, 0.1


class Inspected(NamedTuple):
    """The model's view of each kind of example."""

    clean: Inspection
    noisy: Inspection
    attacked: Inspection


@torch.no_grad()
def inspect_levels(adapter: Adapter, levels: Tensor, blocks: Sequence[int]) -> Inspection:
    """Reads `blocks` and the last block on uint8 images of the model's input size."""
    network, wanted = network_of(adapter), sorted({*blocks, last_block(adapter.family)})
    parts = [
        inspect(adapter, {"pixel_values": network.normalise(batch.to(adapter.device) / 255)}, wanted)
        for batch in levels.split(batch_size(adapter.device))
    ]
    return Inspection(
        {block: torch.cat([part.summaries[block] for part in parts]) for block in wanted},
        {block: torch.cat([part.attention[block] for part in parts]) for block in wanted},
        parts[0].tokens,
    )


def inspect_examples(adapter: Adapter, examples: Examples, blocks: Sequence[int]) -> Inspected:
    kinds = (examples.clean, examples.noisy, examples.attacked)
    return Inspected(*(inspect_levels(adapter, levels, blocks) for levels in kinds))


def last_disruptions(
    changed: Inspection, clean: Inspection, twins: list[int] | slice = slice(None)
) -> Tensor:
    last = max(clean.attention)
    return disruptions(changed.attention[last], clean.attention[last][twins])


def fit_detector(seen: Inspected, block: int, more_attacked: Sequence[Tensor] = ()) -> ClsScorer:
    """Noise counts as clean. `more_attacked` are the class tokens of attacked images that have no twin."""
    harmless = torch.cat([seen.clean.summaries[block], seen.noisy.summaries[block]])
    attacked = torch.cat([seen.attacked.summaries[block], *more_attacked])
    tokens = torch.cat([harmless, attacked])
    scorer = ClsScorer(HeadConfig(block=block, width=tokens.shape[1])).to(tokens.device)
    _standardise(scorer.head, tokens)
    _train(scorer.head, tokens, (torch.arange(len(tokens), device=tokens.device) >= len(harmless)).long())
    return scorer.requires_grad_(False)


def fit_diagnoser(seen: Inspected, block: int, clusters: int, seed: int) -> Diagnoser:
    """PCA and K-means on the attacked class tokens, names by measurement, and an MLP for the labels."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    tokens = seen.attacked.summaries[block]
    shape = HeadConfig(block=block, width=tokens.shape[1])
    head = TokenHead(shape, clusters).to(tokens.device)
    _standardise(head, tokens)
    pca = PCA(min(COMPONENTS, *tokens.shape), random_state=seed)
    projected = pca.fit_transform(head.standardised(tokens).cpu().numpy())
    k_means = KMeans(clusters, n_init=10, random_state=seed).fit(projected)
    labels = torch.from_numpy(k_means.labels_).long().to(tokens.device)

    harmless = harmless_level(last_disruptions(seen.noisy, seen.clean))
    measured, behaviours = last_disruptions(seen.attacked, seen.clean), []
    for cluster in range(clusters):
        members = measured[labels == cluster]
        typical = summarised(members if len(members) else measured)  # Identical images leave clusters empty.
        behaviours.append(
            Behaviour(name=name_of(typical, harmless), typical=typical, share=len(members) / len(labels))
        )
    config = DiagnoserConfig(
        **dict(shape), components=pca.n_components_, behaviours=tuple(behaviours), harmless=harmless
    )
    diagnoser = Diagnoser(config).to(tokens.device)
    diagnoser.axes.copy_(torch.from_numpy(pca.components_.copy()))
    diagnoser.centroids.copy_(torch.from_numpy(k_means.cluster_centers_))
    _train(head, tokens, labels)
    diagnoser.head = head
    return diagnoser.requires_grad_(False)


def _standardise(head: TokenHead, tokens: Tensor) -> None:
    head.mean.copy_(tokens.mean(0))
    head.spread.copy_(tokens.std(0, correction=0).clamp_min(1e-6))


@torch.enable_grad()
def _train(head: TokenHead, tokens: Tensor, labels: Tensor) -> None:
    inputs = head.standardised(tokens)
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=_STEPS)
    for rows in torch.randint(len(inputs), (_STEPS, min(_BATCH, len(inputs))), device=inputs.device):
        logits = head.mlp(functional.dropout(inputs[rows], _DROPOUT))
        optimiser.zero_grad()
        functional.cross_entropy(logits, labels[rows]).backward()
        optimiser.step()
        schedule.step()
