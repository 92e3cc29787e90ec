import json
import os
import shutil
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pixelwall import Firewall
from pixelwall.attacks.batch import FileAttack, stack_pictures
from pixelwall.attacks.recipe import Attacker, Recipe
from pixelwall.cli.app import main
from pixelwall.models.classifier import load_classifier
from tests.models.tiny import folder_of, smooth

SIZES = {"a": (40, 40), "b": (50, 33), "c": (40, 40), "d": (40, 40)}


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for seed, (stem, size) in enumerate(SIZES.items()):
        smooth(seed, size).save(folder / f"{stem}.png")
    return folder


@pytest.fixture
def attack(monkeypatch, capsys, tmp_path):
    def run(method, *arguments, model="timm", out=tmp_path / "out"):
        model = folder_of(model) if isinstance(model, str) else model
        words = ["pixelwall", "attack", method, *arguments, "--model", model, "--out", out]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, capsys.readouterr().err

    return run


def manifest(folder):
    lines = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    return {line["output"]: line for line in lines}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.png")}


def test_the_manifest_is_true_of_the_saved_files(attack, photos, tmp_path):
    assert attack("pgd", photos, "--eps", 7.9)[0] == 0
    classifier, records = load_classifier(folder_of("timm")), manifest(tmp_path / "out")
    assert sorted(records) == [f"{stem}.png" for stem in SIZES]
    for name, record in records.items():
        before, after = Image.open(photos / name), Image.open(tmp_path / "out" / name)
        assert np.abs(np.asarray(after, int) - np.asarray(before)).max() == record["linf"] == 7
        clean, attacked = classifier.predict(stack_pictures([before, after])).tolist()
        assert record["details"] == {"label": clean, "predicted": attacked}
        assert record["success"] == (clean != attacked)


def test_an_interrupted_run_resumes_to_the_same_images(photos, tmp_path):
    attacker = Attacker(Recipe(method="pgd", models=[folder_of("timm")], settings={"steps": 2}))
    list(FileAttack(attacker, [photos], tmp_path / "whole", batch_size=2))
    list(islice(FileAttack(attacker, [photos], tmp_path / "cut", batch_size=2), 1))
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "cut").glob("*.png")}
    assert len(written) == 2
    with (tmp_path / "cut" / "manifest.jsonl").open("a") as file:
        file.write('{"source": "torn')
    assert len(list(FileAttack(attacker, [photos], tmp_path / "cut", batch_size=2))) == 4
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")
    assert manifest(tmp_path / "cut") == manifest(tmp_path / "whole")
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())


@pytest.mark.parametrize("renames", range(2, 6))
@pytest.mark.parametrize("out", ["out", "photos/out"])
def test_a_kill_while_saving_leaves_no_duplicate(photos, tmp_path, monkeypatch, renames, out):
    attacker, out = Attacker(Recipe(method="noise", models=[folder_of("timm")])), tmp_path / out
    replace, done = os.replace, []

    def replace_then_die(source, target):
        replace(source, target)
        done.extend([target] * (Path(target).parent == out))
        if len(done) > renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_then_die)
        list(FileAttack(attacker, [photos], out, batch_size=2))
    assert contents(out)
    list(FileAttack(attacker, [photos], out, batch_size=2))
    assert contents(out).keys() == manifest(out).keys() == {f"{stem}.png" for stem in SIZES}


def test_a_rerun_redoes_what_changed_and_never_attacks_its_own_output(attack, photos):
    out = photos / "out"
    attack("noise", photos, out=out)
    before = contents(out)
    smooth(9).save(photos / "a.png")
    (out / "b.png").unlink()
    assert attack("noise", photos, out=out)[0] == 0
    after = contents(out)
    assert after.keys() == before.keys() == manifest(out).keys()
    assert [name for name in after if after[name] != before[name]] == ["a.png"]


def test_other_settings_are_refused_until_overwrite(attack, photos, tmp_path):
    attack("noise", photos)
    first = contents(tmp_path / "out")
    code, message = attack("noise", photos, "--seed", 1)
    assert (code, "--overwrite" in message, contents(tmp_path / "out")) == (2, True, first)
    assert attack("noise", photos, "--seed", 1, "--overwrite")[0] == 0
    assert all(data != first[name] for name, data in contents(tmp_path / "out").items())


def test_inputs_and_other_peoples_files_are_never_replaced(attack, photos, tmp_path):
    originals = contents(photos)
    attack("noise", photos, out=photos)
    assert originals.items() <= contents(photos).items()
    assert len(contents(photos)) == 8
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a.png").write_bytes(b"not made by this attack")
    attack("noise", photos / "a.png")
    assert (tmp_path / "out" / "a.png").read_bytes() == b"not made by this attack"


def test_bad_files_are_reported_and_the_rest_are_attacked(attack, photos, tmp_path):
    (photos / "cut.png").write_bytes((photos / "a.png").read_bytes()[:80])
    smooth(0, (400, 3)).save(photos / "sliver.png")
    smooth(5).save(photos / "a.jpg")
    code, message = attack("fgsm", photos)
    assert code == 2
    assert "cut.png" in message
    assert "--size" in message
    assert len(manifest(tmp_path / "out")) == len(contents(tmp_path / "out")) == 5


def test_a_link_gives_its_own_name(attack, photos, tmp_path):
    (photos / "link.png").symlink_to(photos / "a.png")
    attack("none", photos)
    assert contents(tmp_path / "out").keys() == contents(photos).keys()


def test_passing_a_detector_is_judged_by_scanning_the_saved_file(attack, photos, tmp_path):
    options = [photos / "a.png", "--size", 224, "--steps", 2, "--detector", "shipped"]
    assert attack("pgd", *options)[0] == 0
    assert (
        manifest(tmp_path / "out")["a.png"]["passed"] is Firewall.load().scan(tmp_path / "out/a.png").allowed
    )


def test_overwriting_from_a_mistyped_path_loses_nothing(attack, photos, tmp_path):
    attack("fgsm", photos)
    before = contents(tmp_path / "out")
    code, message = attack("fgsm", tmp_path / "fotos", "--overwrite")
    assert (code, len(before), contents(tmp_path / "out")) == (2, 4, before)
    assert "does not exist" in message


def test_someone_elses_attack_json_is_kept(attack, photos):
    (photos / "attack.json").write_text('{"method": "mine"}')
    assert "not written by an attack" in attack("fgsm", photos, out=photos)[1]
    assert (photos / "attack.json").read_text() == '{"method": "mine"}'


def test_target_images_are_paired_by_stem(attack, photos, tmp_path):
    targets = tmp_path / "targets"
    targets.mkdir()
    for seed, stem in enumerate("0dc"):
        smooth(10 + seed).save(targets / f"{stem}.jpg")
    options = ["--target", targets, "--steps", 2, "--size", 32, "--model", folder_of("dinov2")]
    assert attack("foa", photos, *options, model="clip")[0] == 0
    paired = [manifest(tmp_path / "out")[f"{stem}.png"]["target"] for stem in "acd"]
    assert paired == [str(targets / f"{stem}.jpg") for stem in "0cd"]
    assert Image.open(tmp_path / "out" / "b.png").size == (32, 32)


@pytest.mark.parametrize("method", ["jailbreak", "fgsm", "pgd", "mim", "cw", "square"])
def test_text_attacks_take_sentences_and_prompts_as_people_save_them(attack, photos, tmp_path, method):
    (tmp_path / "lines.txt").write_bytes("\ufeffthis image\r\n\r\n image . \r\n".encode())
    steps = [] if method == "fgsm" else ["--steps", 3]
    texts = [
        "--sentences",
        tmp_path / "lines.txt",
        "--prompt",
        "describe",
        "--prompts",
        tmp_path / "lines.txt",
    ]
    assert attack(method, photos / "a.png", *texts, *steps, model="llava")[0] == 0
    assert json.loads((tmp_path / "out" / "attack.json").read_text())["texts"] == ["this image", "image ."]
    assert len(manifest(tmp_path / "out")["a.png"]["details"]["answers"]) == 3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["pgd", "--eps", 0.03], "grey levels"),
        (["pgd", "--eps", "nan"], "eps"),
        (["pgd", "--target", "cat.png"], "class number"),
        (["pgd", "--target", 1000], "0 to 999"),
        (["pgd", "--set", "steps"], "NAME=VALUE"),
        (["pgd", "--preset", "best"], "preset"),
        (["pgd", "--strategy", "joint"], "--detector"),
        (["jailbreak"], "VLM"),
        (["m-attack", "--target", "a sentence"], "target image"),
        (["detr-patch"], "not a DETR"),
        (["detr-patch", "--seed", 2**64], "--seed"),
    ],
)
def test_misuse_is_named(attack, photos, arguments, expected):
    code, message = attack(arguments[0], photos, *arguments[1:])
    assert code == 2
    assert expected in message
    assert "Traceback" not in message


def test_the_detr_patch_resumes_and_is_measured_on_held_out_pictures(attack, photos, tmp_path):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 1), ("ffn_dim", 16)]
    }
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=4, **sizes)
    for part in (transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()):
        part.save_pretrained(tmp_path / "detr")
    shutil.copy(photos / "a.png", photos / "patch.png")
    arguments = ["detr-patch", photos, "--steps", 2, "--set", "side=12", "--set", "image_size=[48,32]"]
    assert attack(*arguments, model=tmp_path / "detr")[0] == 0
    report, patch = json.loads((tmp_path / "out" / "patch.json").read_text()), tmp_path / "out" / "patch.png"
    assert list(report["metrics"]) == ["none", "black", "checkerboard", "noise", "learned"]
    assert [image["held_out"] for image in report["images"]] == [True, False, False, False]
    assert Image.open(patch).size == (12, 12)
    written = patch.stat().st_mtime_ns
    assert attack(*arguments, model=tmp_path / "detr")[0] == 0
    assert patch.stat().st_mtime_ns == written
    assert len(contents(tmp_path / "out")) == 5
    assert "--overwrite" in attack(*arguments, "--seed", 1, model=tmp_path / "detr")[1]


def test_an_empty_detector_and_someone_elses_patch_json_are_refused(attack, photos, tmp_path):
    assert "--detector is empty" in attack("fgsm", photos, "--detector", "")[1]
    (out := tmp_path / "mine").mkdir()
    (out / "patch.json").write_text("mine")
    assert "holds another patch.json" in attack("detr-patch", photos, out=out)[1]
    assert (out / "patch.json").read_text() == "mine"
