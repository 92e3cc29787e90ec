"""The repair action and `pixelwall repair`, with the shipped detector and purifier."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor
from typer.testing import CliRunner

from pixelwall import UsageError, Verdict, load_image
from pixelwall.attacks.scaling import hide_by_scaling
from pixelwall.cli.app import build_app
from pixelwall.firewall.repairer import Repairer
from pixelwall.models.surrogates import load_surrogate
from pixelwall.repair import regions
from pixelwall.repair.dither import bent
from pixelwall.repair.eigenshield import TokenShield
from tests.repair.test_protect_actions import Untouched

CPU = torch.device("cpu")


def only_bent(pixels):
    return bent(pixels).clamp(0, 1)


def distance(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b)).mean()


def cli(*arguments):
    return CliRunner().invoke(build_app(), ["repair", *map(str, arguments)], catch_exceptions=False)


def test_attacks_are_repaired_towards_the_real_picture(firewall, clean_examples, attacked_examples):
    repairer, encoder = Repairer(firewall), load_surrogate("facebook/dinov2-small", device="cpu")
    gains = []
    for clean, attacked in zip(map(load_image, clean_examples), attacked_examples, strict=True):
        result = repairer.repair(attacked)
        assert (result.outcome, result.before.verdict) == ("repaired", "adversarial")
        assert firewall.scan(result.picture) == result.after
        pictures = map(pil_to_tensor, (clean, load_image(attacked), result.picture))
        real, before, after = encoder(torch.stack([*pictures]) / 255).pooled
        gains.append(torch.cosine_similarity(after, real, 0) - torch.cosine_similarity(before, real, 0))
    # The first two attacks are on other models, so for this one their repair can only cost a little.
    assert min(gains[:2]) > -0.1 and min(gains[2:]) > 0.4


def test_a_clean_image_is_altered_only_by_purification(firewall, clean_examples):
    picture = load_image(clean_examples[0])
    kept, purified = (Repairer(firewall, purify=purify).repair(picture) for purify in (False, True))
    assert (kept.outcome, purified.outcome) == ("passed", "purified")
    assert distance(kept.picture, picture) == 0 < distance(purified.picture, picture)
    assert distance(purified.picture, regions.repaired(picture, only_bent, CPU)) < 4


def test_what_is_still_flagged_or_was_never_scanned_is_blocked(firewall, clean_examples, attacked_examples):
    failed = Repairer(firewall, Untouched()).repair(attacked_examples[0])
    unscanned = Repairer(firewall, purify=True).mend(load_image(clean_examples[0]), Verdict.failed("no"))
    assert [(each.outcome, each.picture) for each in (failed, unscanned)] == [("blocked", None)] * 2


def test_a_repair_that_needs_the_model_is_refused_before_the_first_attack(firewall):
    with pytest.raises(UsageError, match="not a TokenShield"):
        Repairer(firewall, TokenShield(None))


def test_pixels_away_from_an_attacked_inset_are_kept(firewall, clean_examples, attacked_examples):
    page, box = load_image(clean_examples[2]).resize((720, 480)), (460, 30, 684, 254)
    page.paste(load_image(attacked_examples[0]), box)
    result, real = Repairer(firewall, "purifier").repair(page).picture, load_image(clean_examples[0])
    assert distance(result.crop(box), real) < 0.75 * distance(page.crop(box), real)
    assert distance(result.crop((0, 0, 340, 480)), page.crop((0, 0, 340, 480))) == 0


def test_a_block_of_noise_is_painted_over(firewall, clean_examples):
    picture, box = load_image(clean_examples[2]).resize((448, 448)), (40, 40, 160, 160)
    picture.paste(Image.fromarray(np.random.default_rng(0).integers(0, 256, (120, 120, 3), np.uint8)), box)
    result = Repairer(firewall).repair(picture).picture
    assert np.asarray(result.crop(box)).std((0, 1)).max() < 5
    assert distance(result.crop((240, 0, 448, 448)), picture.crop((240, 0, 448, 448))) == 0


def test_an_attack_in_a_later_frame_is_dropped_with_it(firewall, clean_examples, attacked_examples, tmp_path):
    first = load_image(clean_examples[1])
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[load_image(attacked_examples[0])])
    result = Repairer(firewall).repair(tmp_path / "pages.tif")
    assert (result.outcome, result.before.verdict) == ("repaired", "adversarial")
    assert distance(result.picture, first) == 0


def test_a_scaling_attack_no_longer_shows_its_hidden_picture(firewall, clean_examples):
    cover, hidden = map(load_image, clean_examples[:2])
    attacked = hide_by_scaling(cover.resize((900, 900)), hidden, "nearest-exact")
    result = Repairer(firewall).repair(attacked)
    before, after = (each.resize((224, 224), Image.Resampling.NEAREST) for each in (attacked, result.picture))
    assert result.before.kind == "scaling"
    assert distance(before, hidden) < distance(before, cover)
    assert distance(after, regions.repaired(cover, only_bent, CPU)) < 0.25 * distance(after, hidden)


def test_the_command_keeps_inputs_and_namesakes_and_reports_failures(
    tmp_path, clean_examples, attacked_examples
):
    for folder, source in (("a", attacked_examples[0]), ("b", clean_examples[1])):
        (tmp_path / folder).mkdir()
        shutil.copy(source, tmp_path / folder / "photo.png")
    (tmp_path / "b" / "cut.png").write_bytes(clean_examples[0].read_bytes()[:500])
    result = cli(tmp_path / "a", tmp_path / "b", "--out", tmp_path / "a", "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 2
    assert [line["outcome"] for line in lines] == ["repaired", "error", "passed"]
    assert (tmp_path / "a" / "photo.png").read_bytes() == attacked_examples[0].read_bytes()
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == [
        "photo-2.png",
        "photo-3.png",
        "photo.png",
    ]
    assert distance(load_image(lines[2]["output"]), load_image(clean_examples[1])) == 0


def test_the_command_leaves_nothing_for_a_blocked_image(tmp_path, firewall, clean_examples):
    calibration = firewall.detector.record.calibration.model_copy(update={"threshold": -50})
    firewall.detector.with_record(calibration=calibration).save(tmp_path / "strict")
    assert cli(clean_examples[0], "--out", tmp_path / "out").stdout.split()[0] == "passed"
    result = cli(clean_examples[0], "--out", tmp_path / "out", "--detector", tmp_path / "strict")
    assert (result.exit_code, result.stdout.split()[0]) == (1, "blocked")
    assert not list((tmp_path / "out").iterdir())
    assert cli(tmp_path / "out", "--out", tmp_path / "none").exit_code == 2
    with pytest.raises(UsageError, match="acts inside the model"):
        cli(clean_examples[0], "--out", tmp_path / "out", "--method", "eigenshield-tokens")
