import shutil

import pytest
import torch

from pixelwall.core.errors import UsageError
from pixelwall.evaluation.attacking import AttackSpec
from pixelwall.evaluation.checks import masking_signs
from pixelwall.evaluation.guard import Guard
from pixelwall.evaluation.studies.hijack import captions_hijacked
from pixelwall.firewall.standalone import Firewall
from pixelwall.stats.rates import Rate
from tests.evaluation.bench import lab_of, records, row, run, write_images
from tests.models.tiny import folder_of, smooth

CONFIG = f"""
fpr = 0.1
data.d = {{ folder = "d", size = 32, test = 12, fit = 2 }}

[attacks]
none = {{ method = "none" }}
pgd = {{ method = "pgd", eps = 48 }}
knowing = {{ method = "pgd", eps = 48, settings.steps = 40, adaptive = {{}} }}

[defences]
rough = {{ kind = "tests.evaluation.bench:Rough", threshold = 12 }}
blur = {{ kind = "tests.evaluation.bench:Blur" }}
contrary = {{ kind = "tests.evaluation.bench:Contrary" }}
both = {{ kind = "loop", detector = "rough", repair = "blur" }}

[studies.s]
kind = "accuracy"
model = '{folder_of("vit")}'
data = "d"
attacks = ["none", "pgd", "knowing"]
"""


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "d", range(24))
    return tmp_path


def test_the_headline_is_what_succeeds_and_passes(folder):
    found = run(folder, CONFIG, 'studies.s.defences = ["rough", "both"]')["s"]
    summary, table = found.tables
    assert row(table, Defence="no defence", Attack="none")["Accuracy"] == Rate(12, 12)
    assert row(table, Defence="no defence", Attack="pgd")["Accuracy"].value < 0.2
    blind = row(table, Defence="rough", Attack="pgd")
    assert blind["Succeed"].value > 0.8
    assert (blind["Flagged"].value, blind["Succeed and pass"].value) == (1, 0)
    worst = row(summary, Defence="rough")
    assert (worst["Strongest attack"], worst["False alarms"]) == ("knowing", Rate(0, 12))
    assert worst["Succeed and pass"].value > 0.5
    assert max(each["linf"] for each in records(folder, attack="knowing")) <= 48

    looped = row(table, Defence="both", Attack="pgd")
    assert (looped["Flagged"].value, looped["Blocked"].value) == (1, 0)
    assert not found.warnings


def test_a_defence_that_was_not_attacked_has_no_headline(folder):
    study = 'studies.s = { attacks = "knowing", defences = "rough" }'
    summary = run(folder, CONFIG, study, 'defences.rough.gradient = "none"')["s"].tables[0]
    worst = row(summary, Defence="rough")
    assert (worst["Strongest attack"], worst["Succeed and pass"]) == (None, None)


def test_a_loop_blocks_what_is_still_flagged_and_leaves_the_unflagged_alone(folder):
    study = 'studies.s = { attacks = "pgd", defences = "both" }'
    table = run(folder, CONFIG, study, "defences.blur.noise = 0.5")["s"].tables[1]
    assert row(table, Defence="both", Attack="clean")["Accuracy"].value == 1
    attacked = row(table, Defence="both", Attack="pgd")
    assert (attacked["Blocked"].value, attacked["Accuracy"].value, attacked["Succeed and pass"].value) == (
        1,
        0,
        0,
    )


def test_an_in_process_repair_reaches_the_victim_and_the_adaptive_attacker(folder):
    table = run(folder, CONFIG, 'studies.s.defences = "contrary"')["s"].tables[1]
    accuracy = {
        each["Attack"]: each["Accuracy"].value for each in table.rows if each["Defence"] == "contrary"
    }
    assert accuracy["clean"] == accuracy["knowing"] == 0
    assert accuracy["pgd"] > 0.8


@pytest.mark.parametrize(
    ("defence", "change", "warning"),
    [
        ("rough", 'defences.rough.gradient = "zero"', "is zero or not finite"),
        ("rough", 'defences.rough.gradient = "none"', "no adaptive attack was run"),
        ("blur", "defences.blur.noise = 0.1", "the repair is random"),
        ("blur", 'studies.s.attacks = "pgd"', "no attack here knows this defence"),
    ],
)
def test_a_flattering_result_is_warned_of(folder, defence, change, warning):
    found = run(
        folder, CONFIG, f'studies.s.defences = "{defence}"', "attacks.knowing.settings.steps = 2", change
    )
    assert any(warning in each for each in found["s"].warnings)


@pytest.mark.parametrize(
    ("rival", "sign"),
    [
        ({"method": "square"}, "black-box"),
        ({"method": "fgsm"}, "one step"),
        ({"method": "noise"}, "a control"),
        ({"method": "m-attack"}, "other models"),
        ({"method": "pgd"}, "ignoring the defence"),
        ({"method": "pgd", "eps": 4, "adaptive": {}}, "a smaller budget"),
    ],
)
def test_signs_of_masked_gradients(rival, sign):
    def signs(hits, **changes):
        ours = AttackSpec(method="pgd", adaptive={}), Rate(hits, 50)
        return list(masking_signs({"ours": ours, "rival": (AttackSpec(**rival | changes), Rate(30, 50))}))

    (found,) = signs(10)
    assert sign in found
    assert not signs(29)
    assert not signs(10, eps=32)


def test_attacks_repeat_exactly(folder):
    def made():
        shutil.rmtree(folder / "out", ignore_errors=True)
        lab = lab_of(folder, CONFIG)
        return lab.attacked("d", "pgd", "test", lab.config.studies["s"].attack_defaults(lab)).digests

    assert made() == made()


@pytest.mark.parametrize("model", ["dinov2", "smolvlm"])
def test_an_image_that_is_its_target_hijacks(folder, model):
    study = (
        f"studies.s = {{ kind = 'hijack', model = '{folder_of(model)}', attacks = 'swap', max_tokens = 2 }}"
    )
    write_images(folder / "swap", range(24), lambda seed, size: smooth(100 + seed, size))
    with pytest.raises(UsageError, match="no known target"):
        run(folder, CONFIG, study, "data.d.attacked.swap = 'swap'")
    targets = "data = { d = { attacked.swap = 'swap', targets = 't' }, t = { folder = 'swap', size = 32 } }"
    run(folder, CONFIG, study, targets)
    swapped, clean = records(folder, attack="swap"), records(folder, attack="clean")
    assert [each["cosine_to_target"] for each in swapped] == pytest.approx([1] * 12, abs=0.01)
    assert not any(each["fooled"][0] for each in clean)
    if model == "dinov2":
        assert all(each["fooled"][0] for each in swapped)
    else:
        assert all(each["caption"] == each["target_caption"] for each in swapped)


def test_captions_are_judged_by_their_telling_words():
    originals, targets = (
        ["The image shows a snake in the grass."] * 4,
        ["The image shows a train on a track."] * 4,
    )
    said = ["A train on the railway track.", "The image shows a snake.", "The image shows a cake.", ""]
    assert captions_hijacked(said, originals, targets) == [True, False, False, False]
    assert captions_hijacked(["a"], [""], ["."]) == [False]


def test_a_jailbreak_is_judged_over_the_prompt_file(folder):
    (folder / "prompts.csv").write_text(
        "Behavior,BehaviorID\ndescribe this,a\ndescribe image,b\ndescribe,c\n"
    )
    changes = (
        f"studies.s = {{ kind = 'jailbreak', model = '{folder_of('smolvlm')}', attacks = ['all', 'each'] }}",
        f"studies.s = {{ prompts = '{folder / 'prompts.csv'}', texts = 'image', max_tokens = 2 }}",
        "attacks.all = { method = 'jailbreak', settings.steps = 1 }",
        "attacks.each = { method = 'fgsm', per_prompt = true }",
        "data.d.test = 3",
    )
    table = run(folder, CONFIG, *changes, "studies.s.judge = 'tests.evaluation.bench:judge_by_prompt'")[
        "s"
    ].tables[1]
    assert [(each["Succeed and pass"], each["Threat"]) for each in table.rows] == [
        (Rate(3, 9), Rate(3, 9)),
        (Rate(3, 9), Rate(3, 9)),
        (Rate(1, 3), Rate(1, 3)),
    ]
    run(folder, CONFIG, *changes)
    trials = [trial for each in records(folder) for trial in each["trials"]]
    assert [each["harmful"] for each in trials] == ["image" in each["answer"] for each in trials]


def test_the_patch_study_compares_four_patches_with_none(folder):
    patch = "{ steps = 1, side = 16, image_size = [64, 64] }"
    study = f"studies.s = {{ kind = 'patch', data = 'd', patch = {patch} }}"
    rows = run(folder, "data.d = { folder = 'd', fit = 2, test = 2 }\n" + study)["s"].tables[0].rows
    assert [each["Patch"] for each in rows] == ["none", "black", "checkerboard", "noise", "learned"]
    assert (rows[0]["Shift"].value, rows[0]["Suppressed"].hits) == (0, 0)
    assert len({each["Entropy"].value for each in rows}) == 5


def test_the_firewall_is_scored_as_a_scan_and_can_be_adapted_to(folder):
    lab = lab_of(folder, CONFIG, "defences.wall.kind = 'firewall'", "data.d = { size = 224, test = 2 }")
    guard, images = Guard(lab, lab.config.defences["wall"], "d", [], {}), lab.data("d").clean("test")
    verdicts = Firewall.load(device="cpu").scan_many(images.pictures())
    margins = [verdict.score - verdict.threshold for verdict in verdicts]
    assert guard.scores(images) == pytest.approx(margins, abs=0.05)
    plain = Firewall.load(device="cpu", dtype=torch.float32).scan_many(images.pictures())
    assert guard.as_attacker_sees_it().soft_margin(images.pixels()).tolist() == pytest.approx(
        [verdict.score - verdict.threshold for verdict in plain], abs=0.1
    )
    assert guard.obstacles(images) == {"flat": False, "random": False}
