import json

import pytest
import torch
from torch.nn import functional

from pixelwall.core.errors import DetectorError
from pixelwall.sae.files import load_saes, save_saes
from pixelwall.sae.topk import TopKSae
from pixelwall.sae.trainer import SaeConfig, SaeTrainer, shuffled_batches


def sparse_tokens(count=4096, scale=1.0):
    """Each token is an offset plus three of 48 directions."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(48, 16, generator=generator)
    chosen = torch.randint(48, (count, 3), generator=generator)
    return scale * (5 + (directions[chosen] * torch.rand(count, 3, 1, generator=generator)).sum(1))


def trained(tokens, **settings):
    trainer = SaeTrainer(16, SaeConfig(**{"latents": 128, "k": 4, "steps": 120} | settings))
    for batch in shuffled_batches(tokens, 256, trainer.config.steps, 0):
        trainer.step(batch)
    return trainer


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_learns_at_any_scale_and_reports_it_truly(scale):
    tokens = sparse_tokens(scale=scale)
    trainer = trained(tokens)
    explained = 1 - (trainer.result()(tokens) - tokens).square().sum() / tokens.var(0).sum() / len(tokens)
    assert explained > 0.85
    assert trainer.stats().explained_variance == pytest.approx(explained.item(), abs=0.02)


def test_gradients_match_autograd():
    trainer = trained(sparse_tokens(), steps=5)
    centred = torch.randn(64, 16)
    codes = trainer._encode(centred)
    encoder, decoder = (weight.clone().requires_grad_() for weight in (trainer._encoder, trainer._decoder))
    shift = torch.zeros(16, requires_grad=True)
    z = functional.linear(centred - shift, encoder)
    kept = torch.zeros_like(z).scatter(1, codes.indices, 1.0) * z.relu()
    ((kept @ decoder + shift - centred).square().sum() / 2).backward()
    trainer._backpropagate(centred, codes._replace(values=z.detach().relu().gather(1, codes.indices)))
    for ours, plain in zip(
        (trainer._encoder, trainer._decoder, trainer._offset), (encoder, decoder, shift), strict=True
    ):
        torch.testing.assert_close(ours.grad, plain.grad, atol=1e-4, rtol=1e-4)


def test_revives_dead_latents():
    def after_losing_most(revive):
        trainer = SaeTrainer(16, SaeConfig(latents=64, k=4, steps=150, dead_after=1024, revive=revive))
        trainer._encoder[16:] = 0
        for batch in shuffled_batches(sparse_tokens(), 256, 150, 0):
            trainer.step(batch)
        return trainer.stats()

    left, revived = after_losing_most(False), after_losing_most(True)
    assert left.dead_share >= 0.75 and revived.dead_share < 0.3
    assert revived.explained_variance > left.explained_variance


def test_folders_round_trip_in_sparsifys_layout(tmp_path):
    sae = trained(sparse_tokens(), steps=3).result()
    save_saes({"vision.0": sae}, tmp_path)
    config = json.loads((tmp_path / "vision.0/cfg.json").read_text())
    assert (config["d_in"], config["num_latents"], config["k"], config["activation"]) == (16, 128, 4, "topk")
    assert torch.equal(load_saes(tmp_path)["vision.0"](sparse_tokens(9)), sae(sparse_tokens(9)))
    # sparsify usually gives the size as a multiple of the width.
    (tmp_path / "vision.0/cfg.json").write_text(
        json.dumps(config | {"num_latents": 0, "expansion_factor": 8})
    )
    assert load_saes(tmp_path)["vision.0"].latents == 128


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"transcode": True}, "transcode"),
        ({"activation": "groupmax"}, "groupmax"),
        ({"d_in": 5}, "do not fit"),
        (None, "not a whole"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, change, reason):
    with pytest.raises(DetectorError, match="holds no SAEs"):
        load_saes(tmp_path)
    save_saes({"a": TopKSae(4, 8, 2)}, tmp_path)
    config, weights = tmp_path / "a/cfg.json", tmp_path / "a/sae.safetensors"
    if change:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    else:
        weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(DetectorError, match=reason):
        load_saes(tmp_path)
