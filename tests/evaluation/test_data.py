import shutil

import pytest

from pixelwall.core.errors import UsageError
from pixelwall.evaluation.cache import Cache
from pixelwall.evaluation.data import SPLITS, DataSet, DataSpec
from tests.evaluation.bench import write_images
from tests.models.tiny import noisy


def data_set(root, seed=0, **settings):
    made = DataSet("d", DataSpec(**settings), root, seed, lambda name: made, root / "cache")
    return made


def pictures(images):
    return {sample.picture for sample in images}


@pytest.mark.parametrize("seed", range(5))
def test_no_picture_is_on_two_sides(tmp_path, seed):
    write_images(tmp_path / "clean", range(30))
    write_images(tmp_path / "bad", [*range(8), *range(100, 104)], noisy)
    data = data_set(tmp_path, seed, folder="clean", attacked={"bad": "bad"})
    sides = {split: pictures(data.clean(split)) for split in SPLITS}
    assert [len(side) for side in sides.values()] == [10, 10, 10]
    for split in ("fit", "test"):
        attacked = data.attacked("bad", split)
        assert sorted(each.twin is None for each in attacked) == [False] * 4 + [True] * 2
        assert all(each.twin.path.name == each.path.name for each in attacked if each.twin)
        sides[split] |= pictures(attacked)
    assert len(set.union(*sides.values())) == sum(map(len, sides.values())) == 34


def test_copies_and_caches_are_not_data(tmp_path):
    write_images(tmp_path, range(6))
    write_images(tmp_path / "cache", range(10, 16))
    write_images(Cache(tmp_path / "earlier" / "cache").place("attacks", "key"), range(6), noisy)
    for seed in range(6):
        shutil.copy(tmp_path / f"{seed}.png", tmp_path / f"copy of {seed}.png")
    assert sum(map(len, data_set(tmp_path, folder=".").splits.values())) == 6


def test_a_manifest_decides_sides_attacks_and_classes(tmp_path):
    write_images(tmp_path / "a", range(6))
    write_images(tmp_path / "b", range(6), noisy)
    rows = [
        f"{folder}/{index}.png;{label};{'Test' if index < 2 else 'train'}"
        for index in range(6)
        for folder, label in (("a", index + 10), ("b", "PGD"))
    ]
    (tmp_path / "m.csv").write_text("\n".join(["Path;Label;Use", *rows]))
    data = data_set(tmp_path, manifest="m.csv", classes="label", calibrate=1)
    assert {each.path.name: each.label for each in data.attacked("pgd", "test")} == {"0.png": 10, "1.png": 11}
    assert len(data.attacked("pgd", "fit")) == 3
    assert all(each.target.picture != each.picture for each in data.clean("fit"))


def test_a_domain_is_matched_however_its_accents_are_composed(tmp_path):
    write_images(tmp_path, range(3))
    rows = "path,domain\n0.png,Cafe\u0301\n1.png,caf\u00e9\n2.png,cafe\n"
    (tmp_path / "m.csv").write_text(rows, encoding="utf-8")
    data = data_set(tmp_path, manifest="m.csv", domain="caf\u00e9", fit=0, calibrate=0)
    assert pictures(data.clean("test")) == {"0.png", "1.png"}


def test_a_picture_marked_for_both_sides_is_refused(tmp_path):
    write_images(tmp_path, range(2))
    (tmp_path / "m.csv").write_text("path,picture,use\n0.png,same,train\n1.png,same,test\n")
    with pytest.raises(UsageError, match="'same' is marked for fitting and for testing"):
        data_set(tmp_path, manifest="m.csv").clean("test")


def test_ready_made_attacks_are_never_resized(tmp_path):
    write_images(tmp_path / "clean", range(6))
    write_images(tmp_path / "bad", range(6), noisy)
    settings = {"folder": "clean", "attacked": {"bad": "bad"}}
    data = data_set(tmp_path, **settings)
    assert data.attacked("bad", "test").pixels().shape == data.clean("test").pixels().shape == (2, 3, 32, 32)
    with pytest.raises(UsageError, match="remove `size`"):
        data_set(tmp_path, size=64, **settings).attacked("bad", "test")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"test": 5, "fit": 5}, "has only 6"), ({"classes": "folder"}, "not a class number")],
)
def test_what_the_data_cannot_give_is_named(tmp_path, settings, message):
    write_images(tmp_path / "clean", range(6))
    with pytest.raises(UsageError, match=message):
        data_set(tmp_path, folder="clean", **settings).clean("test")
