"""SAEgis's Eq. 1-5 against a direct, slow transcription."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pixelwall.detectors.from_sae import count_scorer, row_scorer
from pixelwall.detectors.smooth import smooth_score
from pixelwall.sae.selection import FeatureSelector, feature_scores
from pixelwall.sae.topk import TopKSae, top_k
from pixelwall.stats.calibration import interpolated_quantile

seeded = settings(max_examples=15, deadline=None, derandomize=True)
shapes = st.tuples(
    st.integers(2, 9), st.sampled_from([12, 50, 128, 256]), st.integers(1, 8), st.integers(1, 7)
)


def random_sae(width, latents, k):
    sae = TopKSae(width, latents, k)
    sae.b_dec.normal_()
    sae.encoder.bias.normal_(std=0.1)
    return sae


def slow_activations(sae, image, after_top_k=True):
    """a[t][i]"""
    rows = []
    for token in image:
        z = (sae.encoder.weight @ (token - sae.b_dec) + sae.encoder.bias).tolist()
        weakest = sorted(z)[-sae.k] if after_top_k else -math.inf
        rows.append([max(value, 0) if value >= weakest else 0 for value in z])
    return rows


def eq1(sae, image):
    columns = zip(*slow_activations(sae, image), strict=True)
    return [max(column) * math.log(1 + sum(a > 0 for a in column)) for column in columns]


def eq2(sae, clean, attacked):
    def means(images):
        return [sum(column) / len(images) for column in zip(*(eq1(sae, x) for x in images), strict=True)]

    return [a - c for a, c in zip(means(attacked), means(clean), strict=True)]


def eq3(sae, image, features, after_top_k):
    return sum(row[i] > 0 for row in slow_activations(sae, image, after_top_k) for i in features) / len(image)


@seeded
@given(shapes, st.integers(0, 99))
def test_selection(shape, seed):
    torch.manual_seed(seed)
    width, latents, k, tokens = shape
    sae, clean, attacked = (
        random_sae(width, latents, k),
        torch.randn(5, tokens, width),
        torch.randn(3, tokens + 1, width),
    )
    assert feature_scores(sae, clean)[0].tolist() == pytest.approx(eq1(sae, clean[0]), abs=1e-5)
    selector = FeatureSelector(sae)
    for batch in clean.split(2):
        selector.add(batch, attacked=False)
    selector.add(attacked, attacked=True)
    expected = eq2(sae, clean, attacked)
    assert selector.attack_scores().tolist() == pytest.approx(expected, abs=1e-5)
    assert [expected[i] for i in selector.top(6)] == pytest.approx(sorted(expected)[::-1][:6], abs=1e-5)


@seeded
@given(st.lists(shapes, min_size=1, max_size=3), st.booleans(), st.integers(0, 99))
def test_counts_and_their_ensemble(layers, after_top_k, seed):
    torch.manual_seed(seed)
    saes = {str(n): random_sae(*shape[:3]) for n, shape in enumerate(layers)}
    images = {str(n): torch.randn(2, shape[3], shape[0]) for n, shape in enumerate(layers)}
    features = {name: torch.randperm(sae.latents)[:10] for name, sae in saes.items()}
    scorer = (count_scorer if after_top_k else row_scorer)(saes, features)
    eq5 = [
        sum(eq3(saes[n], images[n][i], features[n], after_top_k) for n in saes) / len(saes) for i in range(2)
    ]
    assert scorer.score(images).tolist() == pytest.approx(eq5, abs=1e-5)


@seeded
@given(st.lists(st.floats(0, 64), min_size=2, max_size=200), st.floats(0.01, 0.5))
def test_threshold(scores, alpha):
    ranked, place = sorted(scores), (len(scores) - 1) * (1 - alpha)
    below = math.floor(place)
    eq4 = ranked[below] + (place - below) * (ranked[below + 1] - ranked[below])
    assert interpolated_quantile(scores, alpha) == pytest.approx(eq4, abs=1e-6)


@pytest.mark.parametrize(("latents", "k"), [(32_768, 64), (4096, 32), (1000, 3), (97, 5), (8, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_grouped_top_k_is_exact(latents, k, dtype, device):
    scores = torch.randn(9, latents, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    scores[0, :k] += 9  # Neighbours, which fall in different groups.
    scores[1, :: max(1, latents // 16)] += 9  # All in one group.
    values, indices = top_k(scores, k)
    assert torch.equal(values.sort(descending=True).values, scores.topk(k).values)
    assert torch.equal(scores.gather(1, indices), values)
    assert all(len(set(row)) == k for row in indices.tolist())


def test_encoding_never_holds_all_tokens_by_latents():
    sae, tokens = TopKSae(4, 32_768, 8), torch.randn(2, 700, 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        values = sae.encode(tokens).values
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1400 * 32_768 * 4 / 4
    torch.testing.assert_close(values.sort(descending=True).values, sae.encoder(tokens).topk(8).values)


@pytest.mark.parametrize("build", [count_scorer, row_scorer])
def test_nan_is_not_clean_and_the_smooth_score_leads_downhill(build):
    torch.manual_seed(0)
    scorer = build({"a": random_sae(8, 256, 8)}, {"a": torch.arange(40)})
    tokens = torch.randn(1, 200, 8, requires_grad=True)
    score = smooth_score(scorer, {"a": tokens})
    assert score.item() == pytest.approx(scorer.score({"a": tokens}).item(), abs=1e-4)
    step = torch.autograd.grad(score, tokens)[0].sign()
    assert scorer.score({"a": tokens - 0.2 * step}) < 0.95 * score
    assert scorer.score({"a": tokens.detach().index_fill(1, torch.tensor(3), torch.nan)}).isnan()
