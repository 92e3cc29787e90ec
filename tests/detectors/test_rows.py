import pytest
import torch

from pixelwall.detectors.rows import RowsConfig, RowScorer


def slow_score(scorer, activations):
    total = 0.0
    for name, layer in zip(scorer.layers, scorer.per_layer, strict=True):
        for token in activations[name]:
            if scorer.config.normalise:
                token = (token - token.mean()) / (token.var(correction=0) + 1e-5).sqrt()
            value = layer.weights.bias[0].item()
            for row, bias, weight in zip(
                layer.rows.weight, layer.rows.bias, layer.weights.weight[0], strict=True
            ):
                if (excess := (row @ token + bias).item()) > 0:
                    value += weight.item() * (excess if scorer.config.response == "ramp" else 1)
            total += value / len(activations[name]) / len(scorer.layers)
    return total


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("response", ["step", "ramp"])
def test_it_matches_a_slow_transcription(seed, response):
    torch.manual_seed(seed)
    scorer = RowScorer(
        RowsConfig(widths={"a": 5, "b": 9}, rows=6, response=response, normalise=seed % 2 == 0)
    )
    activations = {"a": torch.randn(7, 5), "b": torch.randn(3, 9)}
    assert scorer.score(activations).item() == pytest.approx(slow_score(scorer, activations), abs=1e-5)


@pytest.mark.parametrize("response", ["step", "ramp"])
def test_a_nan_is_not_scored_away(response):
    scorer = RowScorer(RowsConfig(widths={"a": 4}, rows=3, response=response))
    assert scorer.score({"a": torch.full((2, 4), torch.nan)}).isnan()
