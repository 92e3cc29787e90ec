import json
import shutil

import pytest
from sklearn.metrics import f1_score

from pixelwall.core.errors import UsageError
from pixelwall.evaluation.guard import Guard
from pixelwall.models.adapter import Adapter
from pixelwall.stats.calibration import calibrate
from tests.evaluation.bench import lab_of, records, row, run, write_images
from tests.models.tiny import folder_of, noisy

CONFIG = f"""
fpr = 0.1
data.soft = {{ folder = "soft", size = 32 }}
data.grainy = {{ folder = "grainy", size = 32 }}
attacks.loud = {{ method = "noise", eps = 120, models = ['{folder_of("dinov2")}'] }}
attacks.none = {{ method = "none", models = ['{folder_of("dinov2")}'] }}
defences.rough = {{ kind = "tests.evaluation.bench:Rough" }}

[defences.count]
kind = "fitted"
model = '{folder_of("vit")}'
method = "saegis"
layers = "vision.0"
features = 8
sae = {{ latents = 64, k = 4, steps = 20 }}
sae_data = "soft"

[studies.s]
kind = "detection"
data = ["soft", "grainy"]
attacks = "loud"
defences = "rough"
"""


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "soft", range(30))
    write_images(tmp_path / "grainy", range(30, 60), noisy)
    return tmp_path


def test_the_threshold_comes_from_the_domain_asked_for(folder):
    found = run(folder, CONFIG, 'studies.s.protocol = "cross-domain"')["s"]
    cell = row(found.tables[-1], Setting="soft -> grainy, loud")
    assert cell["False alarms"].value == 1
    assert cell["F1"].value == pytest.approx(2 / 3)
    assert "more false alarms" in found.warnings[0]

    run(folder, CONFIG, 'studies.s = { protocol = "cross-domain", calibrate_on = "target" }')
    lab = lab_of(folder, CONFIG)
    scores = Guard(lab, lab.config.defences["rough"], "soft", [], {}).scores(
        lab.data("grainy").clean("calibrate")
    )
    assert {each["threshold"] for each in records(folder, setting="soft -> grainy, loud")} == {
        calibrate(scores, 0.1).threshold
    }


def test_tables_follow_from_the_records(folder):
    changes = 'protocol = "cross-attack", attacks = ["loud", "none"], reference.mean.rough = 94.4'
    found = run(folder, CONFIG, f"studies.s = {{ {changes} }}")["s"]
    assert len(found.tables[-1].rows) == 4
    for cell in found.tables[-1].rows:
        own = records(folder, setting=cell["Setting"])
        truth, flagged = [each["attack"] != "clean" for each in own], [each["flagged"] for each in own]
        assert cell["F1"].value == pytest.approx(f1_score(truth, flagged))
        assert cell["Succeed and pass"].hits == sum(
            bool(each["success"]) and not each["flagged"] for each in own
        )
    saved = json.loads((folder / "out" / "results.json").read_text())
    assert saved["studies"]["s"]["tables"][0]["rows"][0]["F1"]["reference"] == 0.944


def test_an_ablation_is_cached_until_its_inputs_change(folder, monkeypatch):
    change = 'studies.s = { defences = "count", vary.features = [4, 16] }'
    first = run(folder, CONFIG, change)["s"]
    assert [each["Defence"] for each in first.tables[0].rows] == ["count, features 4", "count, features 16"]
    assert row(first.tables[-1], Defence="count, features 16", Setting="soft, loud")["AUC"].value > 0.9
    assert "Feature overlap" in first.figures[-1].title

    monkeypatch.setattr(Adapter, "activations", lambda *_, **__: pytest.fail("the model ran"))
    assert run(folder, CONFIG, change)["s"].records == first.records
    noisy(0, (32, 32)).save(folder / "soft" / "0.png")
    with pytest.raises(pytest.fail.Exception, match="the model ran"):
        run(folder, CONFIG, change)


@pytest.mark.parametrize("method", ["saegis", "dense", "pip"])
def test_cached_activations_score_as_the_firewall_does(folder, method):
    defence = f"kind = 'fitted', model = '{folder_of('smolvlm')}', method = '{method}', features = 8"
    lab = lab_of(folder, CONFIG, f"defences.d = {{ {defence}, sae = {{ latents = 64, k = 4, steps = 5 }} }}")
    guard, images = Guard(lab, lab.config.defences["d"], "soft", ["loud"], {}), lab.data("soft").clean("test")
    assert guard.scores(images) == pytest.approx(guard.score(images.pixels()), abs=0.02)


def test_domains_that_share_files_are_refused(folder):
    shutil.copytree(folder / "soft", folder / "grainy" / "more")
    with pytest.raises(UsageError, match="learns from it"):
        run(folder, CONFIG, 'studies.s.protocol = "cross-domain"')
