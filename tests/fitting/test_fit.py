import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.svm import SVC
from typer.testing import CliRunner

from pixelwall import AdversarialImageError, DetectorError, Firewall, UsageError, protect
from pixelwall.cli.app import build_app
from pixelwall.core.errors import ModelError
from pixelwall.detectors.detector import Detector
from pixelwall.fitting.evidence import Evidence
from pixelwall.fitting.methods import METHODS
from pixelwall.fitting.options import FitOptions
from pixelwall.fitting.recipe import Recipe, _threshold, fit
from pixelwall.fitting.textures import textured
from pixelwall.sae.trainer import SaeConfig
from tests.models.tiny import folder_of, noisy, smooth, tiny

SMALL = FitOptions(sae=SaeConfig(latents=128, k=4, steps=20), features=16)
SMALL_FLAGS = ["--latents", 64, "--k", 4, "--sae-steps", 10, "--features", 8, "--fpr", 0.1]


def cli(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for name, make in (("clean", smooth), ("attacked", noisy)):
        (root / name).mkdir()
        for seed in range(24):
            make(seed).save(root / name / f"{seed}.png")
    return root


@pytest.mark.parametrize("method", METHODS)
def test_every_method_saves_a_detector_that_scans(method, tmp_path):
    adapter = tiny("idefics3", do_image_splitting=False)
    clean, attacked = [smooth(n) for n in range(24)], [noisy(n) for n in range(24)]
    fit(adapter, clean, attacked, Recipe(method=method, fpr=0.1, options=SMALL)).detector.save(tmp_path)
    firewall = Firewall.load(tmp_path, device="cpu")
    assert firewall.detector.record.preprocessing["do_image_splitting"] is False
    assert firewall.detector.record.calibration.size == 12
    low, high = (torch.tensor([firewall.scan(make(n)).score for n in range(24)]) for make in (smooth, noisy))
    assert high.mean() > low.mean()  # The model is random, so no more can be asked of every method.
    assert firewall.explain(noisy(0)).heat.isfinite().all()
    if method == "pip":
        with pytest.raises(DetectorError, match="PIP"):
            protect(adapter.model, tmp_path)
    else:
        pixels = torch.rand(2, 3, 40, 40, requires_grad=True)
        assert torch.autograd.grad(firewall.soft_margin(pixels).sum(), pixels)[0].abs().sum() > 0


def test_plain_clean_images_cannot_pull_the_refined_threshold_under_its_boundary():
    scores = [-3 + n / 100 for n in range(20)]
    floored, plain = (_threshold(scores, Recipe(method=name, fpr=0.1)) for name in ("refined", "saegis"))
    assert (floored.threshold, floored.above, floored.interval) == (0, 0, (0, plain.interval[1]))
    assert plain.threshold == scores[-2]
    assert _threshold([score + 5 for score in scores], Recipe(fpr=0.1)).threshold == scores[-2] + 5


def test_both_classes_get_the_same_textures_and_a_perturbation_survives_them():
    plain = Image.new("RGB", (60, 40), (120, 120, 120))
    signs = np.indices((40, 60, 3)).sum(0) % 2 * 16 - 8
    clean, attacked = (
        np.asarray(next(textured([picture], 0)), int)
        for picture in (plain, Image.fromarray((120 + signs).astype(np.uint8)))
    )
    assert clean.std((0, 1)).min() > 10
    assert (attacked - clean == signs).mean() > 0.9


def test_one_command_makes_its_own_attacks_and_the_result_serves_every_command(folders, tmp_path):
    broken = tmp_path / "broken.png"
    broken.write_bytes((folders / "clean/0.png").read_bytes()[:80])
    model, out = folder_of("idefics3"), tmp_path / "detector"
    fitted = cli(
        *("fit", "--model", model, "--clean", folders / "clean", "--clean", broken, "--out", out),
        *("--surrogate", folder_of("vit"), "--attacks", 4, *SMALL_FLAGS),
    )
    assert "fresh attacks" in fitted.stdout and fitted.stderr.count("broken.png") == 1
    scanned = cli("scan", folders / "clean", "--detector", out, "--json")
    verdicts = [json.loads(line)["verdict"] for line in scanned.stdout.splitlines()]
    assert verdicts.count("clean") >= 20
    cli("calibrate", folders / "clean", "--detector", out, "--fpr", 0.2, "--out", tmp_path / "again")
    assert Detector.load(tmp_path / "again").record.calibration.size == 24


def test_saes_from_train_sae_are_used_as_they_are(folders, tmp_path):
    model, saes, out = folder_of("vit"), tmp_path / "saes", tmp_path / "detector"
    trained = cli(
        "train-sae",
        folders / "clean",
        "--model",
        model,
        "--layers",
        "vision.0",
        "vision.1.mlp",
        "--out",
        saes,
        "--latents",
        96,
        "--k",
        3,
        "--steps",
        20,
    )
    assert trained.stdout.count("variance explained") == 2
    cli(
        *(
            "fit",
            "--model",
            model,
            "--clean",
            folders / "clean",
            "--attacked",
            folders / "attacked",
            "--out",
            out,
        ),
        *("--method", "saegis", "--saes", saes, "--paper-threshold", *SMALL_FLAGS),
    )
    detector = Detector.load(out)
    assert {name: shape.latents for name, shape in detector.scorers[0].config.saes.items()} == {
        "vision.0": 96,
        "vision.1.mlp": 96,
    }
    assert detector.record.calibration.above > 0  # The default rule leaves none of twelve above it.
    adapter = tiny("vit")
    with protect(adapter.model, out), pytest.raises(AdversarialImageError):
        adapter.model(**adapter.inputs([noisy(n) for n in range(70, 74)]))


@pytest.mark.parametrize(
    ("flags", "error", "reason"),
    [
        (["--fpr", 0.01], UsageError, "at least 107 clean images, and there are 24"),
        (["--fpr", 2], UsageError, "between 0 and 1"),
        (["--method", "magic"], UsageError, "choose from refined"),
        (["--layers", "vision.9"], ModelError, r"vision\.0 to vision\.2"),
        (["--method", "pip"], ModelError, "no language model"),
        (["--method", "pip", "--layers", "vision.0"], UsageError, "reads no others"),
        (["--preprocess", "size"], UsageError, "NAME=VALUE"),
        (["--k", 65], UsageError, "more than the number of latents"),
        (["--features", 65], UsageError, "cannot select 65"),
        (["--attacked", "nowhere"], UsageError, "does not exist"),
    ],
)
def test_bad_requests_are_refused_before_the_work(folders, tmp_path, flags, error, reason):
    usual = [
        "--model",
        folder_of("vit"),
        "--clean",
        folders / "clean",
        "--out",
        tmp_path / "d",
        "--surrogate",
        tmp_path,
    ]
    with pytest.raises(error, match=reason):
        cli("fit", *usual, *SMALL_FLAGS, *flags)
    assert not (tmp_path / "d").exists()


def test_baselines_match_their_definitions():
    torch.manual_seed(0)
    clean, attacked, fresh = (
        torch.rand(9, 1, 5, 6),
        torch.rand(7, 1, 5, 6) + torch.linspace(0, 1, 6),
        torch.rand(4, 5, 6),
    )
    evidence = Evidence(clean=[{"a": x} for x in clean], attacked=[{"a": x} for x in attacked])

    def scores(method):
        return METHODS[method].fit(evidence, ["a"], SMALL).score({"a": fresh}).detach()

    near = [
        torch.cosine_similarity(fresh.mean(1), group.mean((0, 1, 2))[None]) for group in (clean, attacked)
    ]
    torch.testing.assert_close(scores("dense"), near[1] - near[0])
    svm = SVC(kernel="linear", C=10).fit(torch.cat([clean, attacked]).flatten(1), [0] * 9 + [1] * 7)
    assert scores("pip").tolist() == pytest.approx(svm.decision_function(fresh.flatten(1)), abs=1e-3)


def test_heat_shows_where_the_evidence_is():
    adapter = tiny("qwen2.5-vl")
    recipe = Recipe(method="reconstruction", layers=["vision.0"], fpr=0.2, options=SMALL)
    firewall = Firewall.load(
        fit(adapter, [smooth(n) for n in range(16)], recipe=recipe).detector, device="cpu"
    )
    picture = smooth(0, (48, 32))
    picture.paste(noisy(0, (12, 8)), (36, 0))
    heat = firewall.explain(picture).heat
    assert heat[:16, 48:].mean() > 2 * heat[16:, :48].mean()
