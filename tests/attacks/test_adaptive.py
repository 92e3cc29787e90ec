import pytest
import torch

from pixelwall import UsageError
from pixelwall.attacks.adaptive import Adaptive
from pixelwall.attacks.defence import Defence
from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.methods import make_attack
from tests.attacks.digits import digits


def colourfulness(pixels):
    """The digits are grey, so a change that differs between channels gives an attack away."""
    return 255 * (pixels - pixels.mean(dim=1, keepdim=True)).abs().mean(dim=(1, 2, 3)) - 3


def run(attack, defence, model=None, eps=24 / 255):
    digit_model, clean, labels = digits()
    return run_attack(attack, Misclassify(model or digit_model, labels), clean, eps=eps, defence=defence)


def evaded(outcome):
    return (outcome.success & outcome.passed).float().mean()


@pytest.mark.parametrize(
    ("name", "strategy"), [("pgd", "joint"), ("pgd", "orthogonal"), ("pgd", "selective"), ("apgd", "joint")]
)
def test_knowing_the_detector_gets_past_it(name, strategy):
    defence, attack = Defence(soft_margin=colourfulness), make_attack(name, {"steps": 60})
    assert evaded(run(attack, defence)) < 0.1
    outcome = run(Adaptive(attack=attack, strategy=strategy), defence)
    assert evaded(outcome) > 0.7
    assert torch.equal(outcome.passed, colourfulness(outcome.pixels) <= 0)


def test_the_real_detector_judges_and_not_its_stand_in():
    defence = Defence(soft_margin=colourfulness, flags=lambda pixels: [True] * len(pixels))
    assert not run(Adaptive(attack=make_attack("pgd")), defence).passed.any()


def test_a_score_that_is_not_a_number_does_not_pass():
    defence = Defence(soft_margin=lambda pixels: colourfulness(pixels) * torch.nan)
    assert not run(make_attack("none"), defence).passed.any()


@pytest.mark.parametrize("name", ["bim", "apgd"])
def test_bpda_sees_through_a_purifier_that_masks_gradients(name):
    def quantise(pixels):
        return (pixels * 32).round() / 32

    attack, model = make_attack(name), digits()[0]
    assert run(attack, None, lambda pixels: model(quantise(pixels))).success.float().mean() < 0.2
    through_numpy = Defence(purify=lambda pixels: torch.from_numpy(quantise(pixels.numpy())))
    assert evaded(run(Adaptive(attack=attack), through_numpy)) > 0.9


def test_eot_beats_one_draw_of_a_random_purifier():
    model, _, labels = digits()
    generator = torch.Generator().manual_seed(0)

    def shake(pixels):
        return pixels + 0.25 * torch.randn(pixels.shape, generator=generator)

    def expected_gain(samples):
        attack = Adaptive(attack=make_attack("fgsm"), samples=samples)
        pixels = run(attack, Defence(purify=shake, differentiable=True)).pixels
        return sum(Misclassify(model, labels).gain(shake(pixels)).mean() for _ in range(50)) / 50

    assert expected_gain(20) > expected_gain(1) + 0.5


def test_misuse_is_named():
    defence = Defence(soft_margin=colourfulness)
    with pytest.raises(UsageError, match="needs a defence"):
        run(Adaptive(attack=make_attack("pgd")), None)
    with pytest.raises(UsageError, match="joint strategy"):
        run(Adaptive(attack=make_attack("cw"), strategy="orthogonal"), defence)
    with pytest.raises(UsageError, match="cannot adapt"):
        run(Adaptive(attack=make_attack("deepfool")), defence)
