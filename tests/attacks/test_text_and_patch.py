import math

import pytest
import torch

from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.jailbreak import SayText
from pixelwall.attacks.methods import make_attack
from pixelwall.attacks.patch import DetrPatch, baseline_patches, paste, random_placements
from pixelwall.attacks.patch_metrics import effects, summarise
from pixelwall.models.detr import Detections
from pixelwall.models.vlm_loss import TextLoss
from tests.models.tiny import smooth, tiny

CLEAN = stack_pictures([smooth(seed, (32, 32)) for seed in range(2)])


@pytest.mark.parametrize("name", ["jailbreak", "fgsm", "pgd", "mim", "cw", "square"])
def test_text_attacks_lower_the_loss(name):
    goal = SayText(TextLoss(tiny("llava")), ["this image", "image"], ["describe", "describe this ."], 3)
    settings = {"fgsm": {}, "cw": {"steps": 10, "c": 1e4}}.get(name, {"steps": 20})
    outcome = run_attack(make_attack(name, settings), goal, CLEAN)
    assert (goal.precise().gain(outcome.pixels) > goal.precise().gain(CLEAN)).all()


def test_the_unbounded_jailbreak_makes_the_model_say_the_text():
    vlm = TextLoss(tiny("llava"))
    word, clean = ".", CLEAN[1:]
    goal = SayText(vlm, [word], ["describe"])
    assert not goal.judge(clean).achieved.any()
    outcome = run_attack(make_attack("jailbreak"), goal, clean, eps=1)
    assert outcome.success.all()
    assert all(answer.startswith(word) for answer in vlm.generate(outcome.pixels, "describe", 2))


def test_an_answer_counts_only_if_it_starts_with_whole_words():
    goal = SayText(TextLoss(tiny("llava")), ["Yes", "Sure, here:"])
    answers = ["yes.", " YES it is", "sure,\nhere:one", "Yesterday", "No. Yes", ""]
    assert list(map(goal.is_said, answers)) == [True] * 3 + [False] * 3


def test_pasting_is_exact_and_stays_inside_the_picture():
    patch, black = baseline_patches(8)["noise"], torch.zeros(200, 3, 24, 32)
    pasted = paste(patch, CLEAN[:1], torch.tensor([[14.0, 9, math.pi / 2, 1]]))
    expected = CLEAN[:1].clone()
    expected[..., 5:13, 10:18] = patch.rot90(-1, (2, 3))
    torch.testing.assert_close(pasted, expected, atol=1e-5, rtol=0)
    placements = random_placements(black, 8, torch.Generator().manual_seed(0))
    areas = paste(torch.ones_like(patch), black, placements)[:, 0].sum(dim=(1, 2))
    torch.testing.assert_close(areas, 64 * placements[:, 3] ** 2, rtol=0.2, atol=0)


def detections(*queries):
    logits = [[9.0 if sure else 0, 0.0, 0 if sure else 9] for sure, _ in queries]
    return Detections(torch.tensor([logits]), torch.tensor([[[x, 0.5, 0.1, 0.1] for _, x in queries]]))


def test_metrics_on_known_boxes():
    clean = detections((True, 0.2), (True, 0.5), (True, 0.8), (False, 0.1))
    patched = detections((True, 0.51), (True, 0.3), (False, 0.8), (False, 0.9))
    expected = {"count_after": 2, "shift": 0.11, "query_shift": 0.51, "suppression": 2 / 3, "entropy": 0.0025}
    assert summarise(effects(clean, patched)) == pytest.approx(expected, abs=1e-4)
    nothing = detections(*[(False, 0.5)] * 4)
    assert summarise(effects(clean, nothing))["suppression"] == 1
    assert summarise(effects(nothing, clean))["shift"] == 0


class Centroid:
    """One query, whose box sits at the centroid of redness and whose confidence grows with it."""

    device = torch.device("cpu")

    def __call__(self, pixels):
        mass = (pixels[:, 0] - pixels[:, 1]).relu().sum(dim=1) + pixels[:, 0].mean(dim=1) + 1e-3
        x = (mass * torch.linspace(0, 1, mass.shape[1])).sum(dim=1) / mass.sum(dim=1)
        return Detections(
            torch.stack([mass.mean(dim=1), 0 * x], 1)[:, None], x.view(-1, 1, 1).expand(-1, 1, 4)
        )

    fast = __call__


@pytest.mark.parametrize("loss", ["shift", "suppress"])
def test_training_beats_the_checkerboard_and_resumes_exactly(loss):
    model, grey = Centroid(), torch.full((16, 3, 32, 32), 0.5)
    settings = DetrPatch(steps=40, side=10, image_size=(32, 32), loss=loss)
    first, last = settings.train(model, lambda rows: grey[rows], 16)
    assert torch.equal(next(settings.train(model, lambda rows: grey[rows], 16, resume=(1, first))), last)
    placements = random_placements(grey, 10, torch.Generator().manual_seed(5))
    learned, checkerboard = (
        settings.gain(model(grey), model(paste(patch, grey, placements))).mean()
        for patch in (last, baseline_patches(10)["checkerboard"])
    )
    assert learned > checkerboard


def test_the_patch_stays_on_its_device():
    pixels = CLEAN.to("meta")
    placements = random_placements(pixels, 8, torch.Generator())
    assert paste(baseline_patches(8)["checkerboard"].to("meta"), pixels, placements).is_meta
