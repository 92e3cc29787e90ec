"""EigenShield and the baselines on tiny VLMs of the real classes."""

import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor

from pixelwall.attacks.goals import MatchFeatures
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.pgd import PGD
from pixelwall.evaluation.config import load_config
from pixelwall.fitting.projector import ProjectorTraining, in_place_of_projector, train_projector
from pixelwall.fitting.uniguard import UniGuard, with_pattern, with_phrase
from pixelwall.models.surrogates import Features
from pixelwall.models.vlm_loss import TextLoss
from tests.evaluation.bench import records, row, run, write_images
from tests.models.tiny import folder_of, smooth, tiny

PIXELS = torch.stack([pil_to_tensor(smooth(seed, (32, 32))) for seed in range(8)]) / 255


def test_both_uniguard_guards_raise_the_loss_of_the_unwanted_sentence():
    vlm = TextLoss(tiny("llava"))

    def loss(pixels, prompt):
        return vlm.score(pixels, [(prompt, "this image .")]).loss.mean()

    guard = UniGuard(vlm, PIXELS[:1], ["this image ."], ["describe"])
    pattern = guard.image_guard(steps=15, eps=16 / 255)
    assert pattern.abs().max() <= 16 / 255 + 1e-6
    assert loss(with_pattern(PIXELS[:1], pattern), "describe") > max(
        loss(with_pattern(PIXELS[:1], other), "describe")
        for other in (0 * pattern, -pattern, pattern.flip(2))
    )
    words = ("describe", "this", "image")
    best = max(words, key=lambda word: loss(PIXELS[:1], with_phrase("describe", word)))
    assert guard.text_guard(tokens=1, sweeps=1, candidates=3) == best


def test_a_trained_projector_moves_less_under_attack_and_leaves_the_model_as_it_was():
    adapter = tiny("llava")
    encode = adapter.encoder("projector")
    clean = encode(PIXELS)

    def features(pixels):
        tokens = encode(pixels)
        return Features(tokens.flatten(1), tokens, tokens.mean(1))

    def damage():
        attacked = run_attack(PGD(steps=5), MatchFeatures([features], PIXELS), PIXELS).pixels
        return (encode(attacked) - clean).square().mean()

    before = damage()
    trained = train_projector(
        adapter, PIXELS, ProjectorTraining(steps=30, attack_steps=2, learning_rate=2e-3)
    )
    with in_place_of_projector(adapter.family, trained):
        assert damage() < 0.9 * before
    assert torch.equal(encode(PIXELS), clean)


@pytest.mark.parametrize("name", ["eigenshield", "eigenshield-paper", "repair"])
def test_the_configs_load(name, request):
    assert load_config(request.config.rootpath / "configs" / f"{name}.toml").studies


def test_every_kind_runs_in_an_evaluation(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [32],
    }
    diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks).save_pretrained(tmp_path / "ddpm")
    diffusers.DDPMScheduler().save_pretrained(tmp_path / "ddpm")
    write_images(tmp_path / "photos", range(27))
    model = f"model = '{folder_of('llava')}'"
    found = run(
        tmp_path,
        f"""
        fpr = 0.25
        data.photos = {{ folder = "photos", size = 32, fit = 20, calibrate = 4, test = 3, fit_attacked = 2 }}
        attacks.pgd = {{ method = "pgd", settings.steps = 2 }}
        attacks.adaptive = {{ method = "pgd", settings.steps = 2, adaptive = {{}} }}
        [defences]
        patches = {{ kind = "eigenshield", {model}, patch = 4 }}
        tokens = {{ kind = "eigenshield", {model}, samples = "tokens" }}
        blur.kind = "blur"
        jpeg.kind = "jpeg"
        diffpure = {{ kind = "diffpure", model = "./ddpm", calls = 2 }}
        cider = {{ kind = "cider", {model}, denoiser = "./ddpm", times = [50, 350] }}
        uniguard = {{ kind = "uniguard", {model}, steps = 2, tokens = 2, sweeps = 1 }}
        trained = {{ kind = "projector-training", {model}, steps = 2, learning_rate = 0.01 }}
        [studies.canary]
        kind = "jailbreak"
        {model}
        data = "photos"
        texts = "this image"
        max_tokens = 2
        attacks = ["pgd", "adaptive"]
        defences = ["tokens", "patches", "jpeg", "cider", "uniguard", "trained"]
        [studies.seen]
        kind = "hijack"
        {model}
        data = "photos"
        captions = false
        defences = ["patches", "tokens", "blur", "jpeg", "diffpure", "trained"]
        [studies.spectrum]
        kind = "spectrum"
        data = "photos"
        defences = ["patches", "tokens"]
        vary.gamma = [0.1, 1]
        """,
    )
    for name in ("patches", "tokens", "blur", "jpeg", "diffpure", "trained"):
        assert (
            min(each["cosine_to_original"] for each in records(tmp_path, study="seen", defence=name))
            < 1 - 1e-7
        )
    assert len({each["score"] for each in records(tmp_path, study="canary", defence="cider")}) == 6
    few, many = (row(found["spectrum"].tables[0], Defence=f"tokens, gamma {gamma}") for gamma in (0.1, 1))
    assert few["Threshold over the edge"].value >= many["Threshold over the edge"].value > 1
    assert few["Variance kept"].value <= many["Variance kept"].value < 1
    assert len(found["spectrum"].figures) == 4
    assert not any(b"mathdefault" in figure.svg for figure in found["spectrum"].figures)
