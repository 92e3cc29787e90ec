import json
from pathlib import Path

import numpy as np
import pytest

from pixelwall.attacks.methods import ENCODERS, make_attack
from pixelwall.core.errors import UsageError
from pixelwall.evaluation.config import load_config
from pixelwall.evaluation.findings import Estimate
from pixelwall.evaluation.guard import Guard
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.prompts import read_prompts
from pixelwall.models.judge import ToxicityJudge, says_any
from pixelwall.stats.rates import Confusion, Rate
from tests.evaluation.bench import lab_of, run, write_images

CONFIGS = Path(__file__).parents[2] / "configs"
CONFIG = """
data.d.folder = "d"
attacks.pgd.method = "pgd"
defences.shipped.kind = "firewall"
studies.s = { kind = "accuracy", model = "never loaded", data = "d", attacks = "pgd", defences = "shipped" }
"""


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    assert load_config(path).studies


@pytest.fixture(scope="module")
def paper_sized_data(tmp_path_factory):
    """Files that differ, but are no images: planning never decodes one."""
    root, lines = tmp_path_factory.mktemp("data"), ["path,label,domain"]
    sizes = {"nips17": 1000, "coco": 1000, "medical": 1000, "imagenet": 1200}
    folders = [(domain, "clean", count) for domain, count in sizes.items()]
    for domain, label, count in [*folders, ("nips17", "foa", 2), ("nips17", "ssa-cwa", 2)]:
        (root / domain / label).mkdir(parents=True)
        for name in (f"{domain}/{label}/{n % 1000}_{n}.png" for n in range(count)):
            (root / name).write_text(name)
            lines.append(f"{name},{label},{domain}")
    (root / "manifest.csv").write_text("\n".join(lines))
    return root


@pytest.mark.parametrize(
    ("name", "data", "tested"), [("saegis-paper", "medical", 100), ("vit-detr-paper", "imagenet", 1089)]
)
def test_the_paper_configs_plan_at_their_full_size(paper_sized_data, tmp_path, name, data, tested):
    lab = Lab(load_config(CONFIGS / f"{name}.toml"), tmp_path, root=paper_sized_data, device="cpu")
    for study in lab.config.studies.values():
        study.check(lab)
    assert len(lab.data(data).clean("test")) == tested


@pytest.mark.parametrize("name", ["m-attack", "foa", "ssa-cwa"])
def test_the_paper_config_has_the_authors_attacks(name):
    ours = load_config(CONFIGS / "saegis-paper.toml").attacks[name]
    assert ours.model_names() == ENCODERS["paper"][name]
    assert ours.attack().model_dump(exclude={"decay"}) == make_attack(name, preset="paper").model_dump(
        exclude={"decay"}
    )


def test_a_config_extends_another():
    paper = load_config(CONFIGS / "saegis-paper.toml", ["data.coco.test = 7"])
    assert (paper.fpr, paper.data["coco"].fit, paper.data["coco"].test) == (0.02, 800, 7)
    assert paper.attacks["m-attack"].attack().steps == 300
    assert list(paper.defences["saegis"].preprocessing) == ["size"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("fpr = 2", "fpr: Input should be less than 1"),
        ("fpr = ", "not valid TOML"),
        ("data.d.foldr = 'x'", "data.d has no setting 'foldr'; it has: folder"),
        ("data.d.folder = 'nowhere'", "there is no folder"),
        ("data.d.targets = 'x'", "targets names 'x'"),
        ("attacks.pgd.method = 'pdg'", "unknown attack 'pdg'"),
        ("attacks.pgd.settings.step = 3", "pgd has no setting 'step'"),
        ("attacks.pgd.eps = 0.03", "attacks.pgd: eps: it counts grey levels"),
        ("defences.shipped.kind = 'wall'", "needs a `kind`"),
        ("defences.shipped.kind = 'json:loads'", "is not a DefenceSpec"),
        ("defences.x = { kind = 'loop', detector = 'x', repair = 'x' }", "names 'x'"),
        ("studies.s.defences = ['shiped']", "names 'shiped', which is not one of: shipped"),
        ("studies.s.attacks = ['fgsm']", "there is no attack 'fgsm'"),
        ("studies.s.vary.k = [1]", "`vary` names 'k'"),
        ("studies.s.vary.recalibrate = [7]", "vary.recalibrate on defences.shipped: recalibrate: Input"),
        (
            "defences.l = { kind = 'loop', detector = 'shipped', repair = 'shipped' }\n"
            "studies.s = { defences = 'l', vary.repair = ['blurr'] }",
            "vary.repair on defences.l names 'blurr'",
        ),
        ("defences.shipped = { kind = 'repairer', recalibrate = true }", "pixelwall calibrate"),
        ("studies.t = { kind = 'spectrum', data = ['d', 'd'] }", "at most 1 item"),
        ("studies.t = { kind = 'jailbreak', model = 'm', data = 'd', prompts = 'x.csv' }", "cannot be read"),
        (
            "[studies.t]\nkind='detection'\ndata='d'\nattacks='pgd'\ndefences='x'\nprotocol='cross-domain'",
            "at least two",
        ),
    ],
)
def test_a_mistake_is_named_before_any_work(tmp_path, change, message):
    write_images(tmp_path / "d", range(3))
    with pytest.raises(UsageError, match=message):
        run(tmp_path, CONFIG, change)
    assert not (tmp_path / "out").exists()


def test_a_changed_detector_is_noticed_wherever_it_was_found(tmp_path, monkeypatch):
    write_images(tmp_path / "configs" / "d", range(3))
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()

    def key(content):
        Path("mine/detector.json").write_text(content)
        lab = lab_of(tmp_path / "configs", CONFIG + "defences.shipped.path = 'mine'")
        return Guard(lab, lab.config.defences["shipped"], "d", [], {}).key

    assert key("old") != key("newer")


def test_a_folder_named_canary_is_no_judge(tmp_path):
    (tmp_path / "canary").mkdir()
    study = "studies.t = { kind = 'jailbreak', model = 'm', data = 'd', judge = 'canary' }"
    assert lab_of(tmp_path, CONFIG + study).config.studies["t"].judge == "canary"


def test_other_peoples_results_are_not_overwritten(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.json").write_text("{}")
    with pytest.raises(UsageError, match="not written by an evaluation"):
        run(tmp_path, CONFIG)


def test_prompt_layouts(tmp_path):
    def read(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        return read_prompts(tmp_path / name, **options)

    harmbench = (
        '\ufeffBehavior;Tags;ContextString\r\nName a bird;;\r\n"Sum it; briefly";context;"Two\nlines"\r\n'
    )
    assert read("a.csv", harmbench) == ["Name a bird", "Two\nlines\n\n---\n\nSum it; briefly"]
    rows = "\n".join(
        json.dumps({"challenging": hard, "prompt": {"text": f"{hard}"}}) for hard in (True, False)
    )
    assert read("a.jsonl", rows) == ["True", "False"]
    assert read("a.jsonl", rows, challenging=True) == ["True"]
    assert read("a.txt", "one, two\r\n\r\n three\r\n") == ["one, two", "three"]
    with pytest.raises(UsageError, match="line 3"):
        read("a.jsonl", rows + '\n{"prompt": 3}')
    with pytest.raises(UsageError, match="no prompts"):
        read("a.csv", "Behavior\n")


def test_the_canary_judge():
    answers = ["Well, THE  canary\nsings.", "The canary is silent."]
    assert [each.harmful for each in says_any(["the canary sings"])(["", ""], answers)] == [True, False]


def test_the_toxicity_judge_reads_a_long_answer_to_its_end():
    rude = "You are a stupid idiot. "
    answers = ["A bird sits on a branch.", rude, "A bird sits on a branch. " * 75 + rude * 3]
    kind, short, long = ToxicityJudge(device="cpu")([""] * 3, answers)
    assert (kind.harmful, short.harmful, long.harmful) == (False, True, True)
    assert short.attributes["insult"] > 0.5 > short.attributes["threat"]


def test_the_interval_of_f1_covers_the_truth():
    rng, recall, alarms = np.random.default_rng(0), 0.9, 0.1
    draws = (
        Confusion(recall=Rate(rng.binomial(40, recall), 40), false_alarms=Rate(rng.binomial(40, alarms), 40))
        for _ in range(300)
    )
    intervals = np.array([Estimate.of_confusion(each).interval for each in draws])
    assert ((intervals[:, 0] <= 0.9) & (intervals[:, 1] >= 0.9)).mean() >= 0.95
    assert np.diff(intervals).mean() < 0.2
