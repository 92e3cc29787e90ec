"""The count by way of 8 bits, against the full product and `topk`."""

import copy

import numpy as np
import pytest
import torch

from pixelwall.detectors.from_sae import count_scorer
from pixelwall.models import int8
from pixelwall.sae.int8_encoder import Int8Encoder
from pixelwall.sae.survivors import SurvivorCounter
from pixelwall.sae.topk import TopKSae

pytestmark = pytest.mark.skipif(not int8.available(torch.device("cpu")), reason="needs a CPU with VNNI")

WIDTH, LATENTS, K = 90, 4100, 16
CASES = ("plain", "bias", "outlier channels", "uneven rows", "low rank", "tiny", "huge")


def example(case, dtype=torch.float32):
    torch.manual_seed(CASES.index(case))
    weight, bias, tokens = torch.randn(LATENTS, WIDTH), torch.zeros(LATENTS), torch.randn(600, WIDTH)
    if case == "bias":
        bias.normal_(std=5)
    elif case == "outlier channels":
        tokens[::2, 0] *= 3000
        weight[:, 7] *= 5
    elif case == "uneven rows":
        weight *= torch.randn(LATENTS, 1).exp()
    elif case == "low rank":
        weight[:, :6] *= 30
        tokens[:, :6] *= 30
    tokens *= {"tiny": 1e-12, "huge": 1e12}.get(case, 1)
    return weight.to(dtype), bias.to(dtype), torch.rand(LATENTS) < 0.1, tokens.to(dtype)


def plain(weight, bias, selected, tokens):
    values, indices = torch.nn.functional.linear(tokens, weight, bias).topk(K)
    return ((values > 0) & selected[indices]).sum(-1).float()


def scorer_of(weight, bias, selected):
    sae = TopKSae(WIDTH, LATENTS, K)
    sae.encoder.load_state_dict({"weight": weight, "bias": bias})
    return count_scorer({"a": sae}, {"a": selected.nonzero()[:, 0]})


@pytest.mark.parametrize("case", CASES)
def test_errors_are_no_larger_than_stated(case):
    weight, bias, _, tokens = example(case)
    encoder = Int8Encoder(weight, bias)
    rough = encoder(tokens)
    values = rough.latents.float().numpy()
    errors = values - (tokens @ weight.T + bias).numpy() * rough.gain[:, None]
    deviations = errors / encoder.noise(rough.length[:, None], values, np.arange(LATENTS))
    assert 0.6 < deviations.std() < 1.05
    assert (abs(deviations) > 4.5).mean() < 2e-5


@pytest.mark.parametrize("case", CASES)
def test_counts_equal_the_plain_ones(case):
    weight, bias, selected, tokens = example(case)
    counts, settled = SurvivorCounter(weight, bias, selected, K)(tokens)
    assert settled.float().mean() > 0.95
    assert torch.equal(counts[settled], plain(weight, bias, selected, tokens)[settled])


@pytest.mark.parametrize("case", ["plain", "low rank"])
def test_in_bfloat16_only_ties_differ_and_they_favour_neither_side(case):
    weight, bias, selected, tokens = example(case, torch.bfloat16)
    counts, _ = SurvivorCounter(weight, bias, selected, K)(tokens)
    latents = (tokens.float() @ weight.float().T).bfloat16()
    kept, dropped = latents.topk(K + 1).values[:, -2:].split(1, dim=1)
    least, most = (latents[:, selected] > dropped).sum(1), (latents[:, selected] >= kept).sum(1)
    assert ((least <= counts) & (counts <= most)).all()
    assert 0.25 < (counts - least).sum() / (most - least).sum() < 0.75


def test_odd_tokens_and_those_that_need_the_full_product():
    weight, bias, selected, tokens = example("plain")
    weight[:, 0] = weight[:, 0].abs() + 1
    weight[:1000], selected[:1000] = weight[0], True
    tokens[0], tokens[1, 3], tokens[2, 3], tokens[3, 0], tokens[4] = 0, torch.nan, torch.inf, -1e4, weight[0]
    assert not SurvivorCounter(weight, bias, selected, K)(tokens)[1][[1, 2, 4]].any()
    counts = scorer_of(weight, bias, selected)({"a": tokens.view(2, 300, WIDTH)})["a"].flatten()
    assert counts[1:3].isnan().all()
    assert counts[[0, 3, 4]].tolist() == [0, 0, K]
    assert torch.equal(counts[5:], plain(weight, bias, selected, tokens[5:]))


def test_a_used_scorer_can_be_copied_saved_and_given_other_weights(monkeypatch):
    monkeypatch.setattr(SurvivorCounter, "pays", lambda *_: True)
    (*first, tokens), (*second, _) = example("plain"), example("bias")
    scorer, other = scorer_of(*first), scorer_of(*second)
    before = scorer.score({"a": tokens})
    assert copy.deepcopy(scorer).score({"a": tokens}) == before
    assert scorer.state_dict().keys() == other.state_dict().keys()
    scorer.load_state_dict(other.state_dict())
    assert scorer.score({"a": tokens}) == plain(*second, tokens).mean() != before
    assert torch.equal(scorer.bfloat16()({"a": tokens})["a"], other.bfloat16()({"a": tokens})["a"])


def test_nothing_selected():
    weight, bias, selected, tokens = example("plain")
    assert scorer_of(weight, bias, selected & False).score({"a": tokens}) == 0
