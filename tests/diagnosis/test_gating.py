import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from pixelwall import AdversarialImageError, Firewall, ModelError, UsageError, load_image, protect
from pixelwall.cli.app import build_app
from pixelwall.detectors.detector import Detector
from pixelwall.firewall.diagnose import Diagnostician
from pixelwall.fitting.gating.heads import inspect_levels
from pixelwall.fitting.gating.recipe import GatingFit, GatingSettings
from pixelwall.fitting.gating.training import GateSettings
from pixelwall.fitting.recipe import Recipe, fit
from pixelwall.stats.rates import Rate
from tests.evaluation.bench import row, run, write_images
from tests.models.tiny import folder_of, noisy, smooth, tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = GatingSettings(crops=48, steps=3, eps=(32,), scales=(1,))


def cli(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds `clean` and `attacked` images, and a `detector` fitted on them."""
    root = tmp_path_factory.mktemp("gating")
    write_images(root / "clean", range(24))
    write_images(root / "attacked", range(24), noisy)
    folders = ["--clean", root / "clean", "--attacked", root / "attacked", "--out", root / "detector"]
    options = ["--method", "attention-gating", "--layers", "vision.1", "--attacks", 12, "--fpr", 0.1]
    assert "vision.1.cls" in cli("fit", "--model", folder_of("timm"), *folders, *options).stdout
    return root


def flagged_and_passed(root):
    firewall = Firewall.load(root / "detector", device="cpu")
    return (
        pick(sorted((root / name).iterdir()), key=lambda path: firewall.scan(path).score)
        for name, pick in (("attacked", max), ("clean", min))
    )


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_gates_bring_attacked_features_back_and_leave_the_model_as_it_was(name):
    adapter = tiny(name)
    weights = {key: value.clone() for key, value in adapter.model.state_dict().items()}
    fitting = GatingFit(adapter, map(smooth, range(12)), SMALL)
    gates, network, examples = fitting.gates(GateSettings(epochs=8)), fitting.network, fitting.examples

    def distance():
        return 1 - torch.cosine_similarity(network(examples.attacked / 255).tokens, clean, dim=-1).mean()

    clean = network(examples.clean / 255).tokens
    before = distance()
    with gates.attached(adapter, {"pixel_values": network.normalise(examples.attacked / 255)}, range(48)):
        assert distance() < 0.99 * before
    assert all(torch.equal(weights[key], value) for key, value in adapter.model.state_dict().items())
    assert not any(parameter.requires_grad for parameter in adapter.model.parameters())

    def differ(trained):
        return any(not torch.equal(each[0], each[1]) for each in trained.per_block.parameters())

    assert differ(gates)
    assert not differ(fitting.gates(GateSettings(epochs=8), "single"))
    tokens = inspect_levels(adapter, examples.attacked, [fitting.block]).summaries[fitting.block]
    nearest = gates.diagnoser.nearest_cluster(tokens)
    assert torch.equal(gates.diagnoser(tokens), nearest)
    assert [each.share for each in gates.diagnoser.config.behaviours] == pytest.approx(
        nearest.bincount() / 48
    )


def test_protect_blocks_or_gates_only_the_flagged_row(root):
    adapter, detector = tiny("timm"), Detector.load(root / "detector")
    flagged, passed = flagged_and_passed(root)
    pixels = adapter.inputs([Image.open(passed), Image.open(flagged)])["pixel_values"]
    usual = adapter.model(pixels)
    with protect(adapter.model, detector), pytest.raises(AdversarialImageError, match=r"\[1\]"):
        adapter.model(pixels)
    with protect(adapter.model, detector, action="repair", method="gates") as guard:
        gated = adapter.model(pixels)
    assert guard.repaired == (1,)
    assert torch.equal(gated[0], usual[0])
    assert not torch.equal(gated[1], usual[1])


def test_diagnose_names_the_cluster_draws_it_and_goes_on_after_a_bad_file(root, tmp_path):
    flagged, passed = flagged_and_passed(root)
    (broken := tmp_path / "broken.png").write_bytes(passed.read_bytes()[:60])
    options = ["--detector", root / "detector", "--out", tmp_path / "maps"]
    result = cli("diagnose", flagged, broken, passed, *options, "--json")
    lines = {line["verdict"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert result.exit_code == 2
    assert lines["adversarial"].keys() == lines["clean"].keys() == lines["error"].keys()
    assert lines["adversarial"]["basis"] == "diagnoser"
    behaviours = Detector.load(root / "detector").parts[1].config.diagnoser.behaviours
    found = lines["adversarial"]["behaviour"], lines["adversarial"]["shift"]
    assert found in [(each.name, each.typical.shift) for each in behaviours]
    assert lines["clean"]["behaviour"] is lines["error"]["output"] is None
    assert Image.open(lines["adversarial"]["output"]).width == 1000
    told = cli("diagnose", flagged, *options)
    assert told.exit_code == 0
    assert "typical of its cluster" in told.stdout


def test_without_a_diagnoser_attention_is_compared_with_the_repaired_copy():
    diagnostician = Diagnostician(Firewall.load(device="cpu"), device="cpu")
    attacked, clean = (load_image(EXAMPLES / name / "rocket.png") for name in ("attacked", "clean"))
    diagnosis = diagnostician.diagnose(attacked)
    assert diagnosis.finding.basis == "twin"
    assert diagnosis.finding.behaviour == diagnostician.compare(attacked, clean).behaviour == "shifting"
    assert diagnosis.heads.shape == (6, 16, 16)
    assert diagnostician.diagnose(clean).finding is None
    assert diagnostician.compare(clean, clean).behaviour == "clean-like"


def test_what_gating_cannot_fit_is_refused():
    clean = [smooth(seed) for seed in range(24)]

    def fitted(name, **settings):
        fit(tiny(name), clean, recipe=Recipe(method="attention-gating", fpr=0.1, **settings))

    with pytest.raises(ModelError, match="is a VLM"):
        fitted("llava")
    with pytest.raises(UsageError, match="reads one block"):
        fitted("timm", layers=["vision.0", "vision.1"])
    with pytest.raises(ModelError, match=r"vision\.0 to vision\.2"):
        fitted("timm", layers=["vision.7"])
    with pytest.raises(UsageError, match="at least 6 attacks"):
        fitted("timm", attacks=2)


def test_an_evaluation_has_every_part(tmp_path):
    write_images(tmp_path / "images", range(20))
    fitted = "fit = { crops = 16, steps = 1 }"
    study = f"model = {json.dumps(folder_of('vit'))}, data = 'a'"
    findings = run(
        tmp_path,
        f"""
        fpr = 0.25
        data.a = {{ folder = "images", size = 32, fit = 10, calibrate = 4 }}
        attacks.noise = {{ method = "noise" }}
        attacks.pgd = {{ method = "pgd", settings.steps = 2 }}
        attacks.knowing = {{ method = "pgd", settings.steps = 2, adaptive = {{}} }}
        [defences]
        cls = {{ kind = "cls-detector", {fitted} }}
        gates = {{ kind = "gates", {fitted}, routing = "shuffled", gates.first_block = 1 }}
        tuned = {{ kind = "fine-tuned", {fitted} }}
        loop = {{ kind = "loop", detector = "cls", repair = "gates" }}
        [studies]
        one = {{ kind = "accuracy", {study}, attacks = ["knowing"], defences = ["gates", "tuned", "loop"] }}
        two = {{ kind = "diagnosis", {study}, attacks = ["noise", "pgd"], defences = "cls", {fitted} }}
        """,
    )
    assert row(findings["one"].tables[1], Defence="loop", Attack="knowing")["Blocked"] == Rate(0, 6)
    detection, attacks, clusters = findings["two"].tables
    assert row(detection, Images="all")["cls"].total == 18
    assert row(attacks, Attack="pgd")["Shift"].value > 0
    assert sum(each["Share"].value for each in clusters.rows) == pytest.approx(1)
