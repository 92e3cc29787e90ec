"""SAEgis as published, and the baselines that its paper compares it with."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from pixelwall.detectors.count import CountConfig, CountScorer
from pixelwall.detectors.dense import DenseConfig, DenseScorer
from pixelwall.detectors.from_sae import count_scorer, row_scorer, shapes_of
from pixelwall.detectors.pip import PipConfig, PipScorer
from pixelwall.detectors.reconstruction import ReconstructionScorer
from pixelwall.detectors.rows import RowScorer
from pixelwall.fitting.evidence import Evidence, views_of
from pixelwall.fitting.options import FitOptions, saes_for
from pixelwall.models.runtime import fast_dtype
from pixelwall.sae.selection import FeatureSelector
from pixelwall.sae.topk import TopKSae

PAPER_FEATURES = 256
_PIP_BINS = 64
_PIP_PENALTY = 10
_USUAL_ERROR_IMAGES = 32


def select_features(evidence: Evidence, saes: dict[str, TopKSae], options: FitOptions) -> dict[str, Tensor]:
    """Eq. 1 and 2 on every layer. Each view counts as an image."""
    features = {}
    for layer, sae in saes.items():
        fast = copy.deepcopy(sae)
        fast.encoder.to(fast_dtype(sae.b_dec.device))
        selector = FeatureSelector(fast)
        for images, attacked in ((evidence.clean, False), (evidence.attacked, True)):
            for image in images:
                selector.add(image[layer].to(options.device), attacked=attacked)
        features[layer] = selector.top(options.features or PAPER_FEATURES)
    return features


def fit_count(evidence: Evidence, layers: Sequence[str], options: FitOptions) -> CountScorer:
    saes = saes_for(evidence.clean, layers, options)
    return count_scorer(saes, select_features(evidence, saes, options))


def fit_count_before_top_k(evidence: Evidence, layers: Sequence[str], options: FitOptions) -> RowScorer:
    saes = saes_for(evidence.clean, layers, options)
    return row_scorer(saes, select_features(evidence, saes, options))


@torch.no_grad()
def fit_dense(evidence: Evidence, layers: Sequence[str], options: FitOptions) -> DenseScorer:
    scorer = DenseScorer(DenseConfig(widths={layer: evidence.clean[0][layer].shape[-1] for layer in layers}))
    for layer, prototypes in zip(layers, scorer.prototypes, strict=True):
        for prototype, images in zip(prototypes, (evidence.clean, evidence.attacked), strict=True):
            prototype.copy_(torch.stack([view.float().mean(0) for view in views_of(images, layer)]).mean(0))
    return scorer


@torch.no_grad()
def fit_reconstruction(
    evidence: Evidence, layers: Sequence[str], options: FitOptions
) -> ReconstructionScorer:
    saes = saes_for(evidence.clean, layers, options)
    scorer = ReconstructionScorer(CountConfig(saes=shapes_of(saes)))
    for own, trained in zip(scorer.saes, saes.values(), strict=True):
        own.load_state_dict(trained.state_dict())
    scorer.to(options.device)
    images = evidence.clean[:_USUAL_ERROR_IMAGES]
    errors = [scorer.errors({layer: image[layer].to(options.device) for layer in layers}) for image in images]
    scorer.usual.copy_(torch.cat(errors).mean(0).clamp_min(1e-30))
    return scorer.cpu()


@torch.no_grad()
def fit_pip(evidence: Evidence, layers: Sequence[str], options: FitOptions) -> PipScorer:
    from sklearn.svm import SVC

    _, tokens, heads = evidence.clean[0][layers[0]].shape
    scorer = PipScorer(PipConfig(probes=tuple(layers), heads=heads, bins=min(tokens, _PIP_BINS)))
    labels = [0] * len(evidence.clean) + [1] * len(evidence.attacked)
    for probe, linear in zip(layers, scorer.svms, strict=True):
        groups = (evidence.clean, evidence.attacked)
        features = torch.cat(
            [scorer.features(image[probe].cpu()) for images in groups for image in images]
        ).double()
        # One matrix product for the kernel, instead of libsvm's own loop over tens of thousands of features.
        svm = SVC(kernel="precomputed", C=_PIP_PENALTY).fit((features @ features.T).numpy(), labels)
        weight = torch.from_numpy(svm.dual_coef_) @ features[svm.support_]
        linear.load_state_dict({"weight": weight, "bias": torch.from_numpy(svm.intercept_)})
    return scorer
