import copy
import csv

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data as samples

from pixelwall import Firewall
from pixelwall.detectors.detector import Detector
from pixelwall.detectors.screen import Screen, ScreenConfig
from pixelwall.fitting.distortions import draw_history
from pixelwall.fitting.shipped import attack_mix, corpus, patches, polishing, training
from pixelwall.fitting.shipped.build import Build
from pixelwall.fitting.shipped.recipe import Recipe
from pixelwall.fitting.treatments import TREATMENTS

TINY = Recipe(
    layers=("vision.0", "vision.1"),
    rendered=1,
    attack_batches=6,
    attack_batch=1,
    attack_effort=0.01,
    sae={"latents": 64, "k": 4, "steps": 2},
    counted=8,
    rows=16,
    adapter_rank=2,
    steps=2,
    pairs=2,
    screen_steps=2,
    screen_pairs=2,
    patch_batches=1,
    referee_attacks=(("transfer", 1), ("faint", 2), ("smooth", 1)),
    referee_batch=1,
    hearings=[hearing._replace(rounds=1) for hearing in Recipe().hearings],
    referee_pairs=8,
    made=0,
    fpr=0.5,
)


@pytest.fixture
def data(tmp_path):
    """Clean `train` rows, and rows of other uses that are not images, so that reading one fails."""
    folder, photo = tmp_path / "data", Image.fromarray(samples.astronaut())
    folder.mkdir()
    (folder / "unreadable.png").touch()
    rows = [("unreadable.png", "clean", "photo", use, use) for use in ("dev", "test")]
    for n in range(30):
        photo.crop((9 * n, 5 * n, 10 * n + 220, 5 * n + 224)).save(folder / f"{n}.jpg")
        rows.append((f"{n}.jpg", "clean", "sticker" if n < 5 else "photo", f"picture {n // 2}", "train"))
    with (folder / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "domain", "picture", "use"), *rows])
    return folder


def test_the_rebuild_runs_from_train_rows_alone_and_resumes(data, tmp_path, monkeypatch, clean_examples):
    monkeypatch.setattr(corpus, "SOURCES", ())
    small = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    monkeypatch.setattr(attack_mix, "ENCODERS", (small,) * 3)
    monkeypatch.setattr(patches, "MODELS", {small: 1, "timm/resnet18.a1_in1k": 1})
    monkeypatch.setattr(attack_mix, "CLASSIFIERS", (small,) * 4)
    monkeypatch.setattr(attack_mix, "CLIPS", (small,) * 2)
    build = Build(TINY, data, tmp_path / "work", torch.device("cpu"))
    build.workers = 0
    firewall = Firewall.load(build.calibrate())
    assert np.isfinite(firewall.scan(clean_examples[0]).score)
    assert {folder.name for folder in build.train().iterdir()} == {
        "count",
        "sae-start",
        "random-start",
        "adapted",
    }

    before, after = (
        Detector.load(folder).parts[0].per_layer[0] for folder in (build.train() / "adapted", build.polish())
    )
    assert (before.weights.weight != after.weights.weight).any(1).tolist() == [False, True, False]

    lost = build.attack()[2]
    before = lost.read_bytes()
    lost.unlink()
    assert build.attack()[2].read_bytes() == before


def test_drawing_hard_windows_keeps_the_mean_loss():
    torch.manual_seed(0)
    losses = torch.rand(40) ** 6
    draws = [polishing._drawn(losses + 0.05, 0.25) for _ in range(2000)]
    assert torch.stack([losses[rows].mean() for rows, _ in draws]).mean() > 2 * losses.mean()
    estimates = torch.stack([losses[rows] @ boost for rows, boost in draws])
    assert estimates.mean().item() == pytest.approx(losses.sum().item(), rel=0.02)


def test_folding_keeps_what_the_screen_computes():
    torch.manual_seed(0)
    screen, pixels = training._trainable(Screen(ScreenConfig())), 255 * torch.rand(2, 3, 64, 64)
    screen(pixels)
    expected = screen.eval()(pixels)
    plain = Screen(ScreenConfig())
    plain.load_state_dict(training._folded(screen).state_dict())
    torch.testing.assert_close(plain(pixels), expected)


@pytest.mark.parametrize("seed", range(20))
def test_a_history_is_the_same_for_both_twins_and_treatments_keep_the_size(seed):
    rng, picture = np.random.default_rng(seed), Image.fromarray(samples.coffee()).resize((70, 50))
    history = draw_history(rng, 1)
    assert history(picture).tobytes() == history(copy.copy(picture)).tobytes()
    for result in [history(picture), *(treat(picture, rng) for treat in TREATMENTS.values())]:
        assert (result.size, result.mode) == (picture.size, "RGB")
