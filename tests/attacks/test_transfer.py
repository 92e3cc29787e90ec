import pytest
import torch
from scipy.fft import dctn
from torch.nn.functional import interpolate

from pixelwall.attacks.base import Task
from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.crops import random_boxes, resized_crops
from pixelwall.attacks.foa import cluster_means, transport_plan
from pixelwall.attacks.goals import MatchFeatures, Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.methods import make_attack
from pixelwall.attacks.region import Region
from pixelwall.attacks.ssa_cwa import dct_matrix
from pixelwall.models.surrogates import load_surrogate
from tests.models.tiny import folder_of, smooth

CLEAN = stack_pictures([smooth(seed, (40, 36)) for seed in range(3)])
TARGETS = stack_pictures([smooth(seed, (32, 32)) for seed in range(3, 6)])
TRANSFER = [
    ("feature-matching", {}),
    ("feature-matching", {"features": "tokens", "crop": (0.7, 1), "update": "adam"}),
    ("m-attack", {"update": "raw-momentum", "decay": 0.9}),
    ("m-attack", {"target_crops": 0}),
    ("foa", {"clusters": 3}),
    ("foa", {"clusters": 3, "take_turns": False, "target_crops": 0, "repel": 0}),
    ("foa", {"weighting": "whole-image", "normalise_over": "channels", "clusters": 99, "take_turns": False}),
    ("ssa-cwa", {"samples": 2}),
    ("mim", {}),
]


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.fixture(scope="module")
def encoders():
    return [load_surrogate(folder_of(name), device="cpu", dtype=torch.float32) for name in ("clip", "dinov2")]


@pytest.mark.parametrize(("name", "settings"), TRANSFER)
@pytest.mark.parametrize("targets", [None, TARGETS], ids=["untargeted", "targeted"])
def test_features_move_the_right_way_and_further_than_under_noise(encoders, name, settings, targets):
    goal = MatchFeatures(encoders, CLEAN, targets)
    attacked, noisy = (
        goal.gain(run_attack(attack, goal, CLEAN).pixels) - goal.gain(CLEAN)
        for attack in (make_attack(name, {"steps": 10} | settings), make_attack("noise"))
    )
    assert (attacked > 0).all()
    assert attacked.mean() > 2 * noisy.abs().mean()


@pytest.mark.parametrize(
    ("name", "settings"), [*TRANSFER, ("pgd", {}), ("apgd", {}), ("cw", {}), ("fab", {})]
)
def test_no_step_waits_for_the_device_or_leaves_it(name, settings):
    """On the meta device, reading a value or mixing in a CPU tensor raises."""
    surrogate = load_surrogate(folder_of("timm"), device="cpu", dtype=torch.bfloat16).to("meta")
    clean, targets = CLEAN.to("meta"), TARGETS.to("meta")
    goal = MatchFeatures([surrogate], clean, targets)
    if name == "fab":
        goal = Misclassify(surrogate.logits, torch.zeros(3, dtype=torch.long, device="meta"))
    attack, task = make_attack(name, settings | {"steps": 2}), Task(goal, Region.around(clean, 0.1), seeded())
    with torch.no_grad():
        assert (attack.search if name in ("cw", "fab") else attack.propose)(task).is_meta


@pytest.mark.parametrize(("preset", "passes"), [("quick", (3, 4 + 1)), ("paper", (6, 6))])
def test_turns_and_kept_target_crops_save_passes(encoders, preset, passes):
    calls = []

    def counted(pixels):
        calls.append(pixels.requires_grad)
        return encoders[0](pixels)

    goal = MatchFeatures([counted, encoders[1]], CLEAN, TARGETS)
    attack = make_attack("m-attack", {"steps": 6}, preset)
    attack.propose(Task(goal, Region.around(CLEAN, 0.1), seeded()))
    assert (calls.count(True), calls.count(False)) == passes


def test_crops_equal_cropping_then_resizing():
    whole, part = torch.tensor([[0.0, 0, 1, 1]] * 3), torch.tensor([[0.25, 0.5, 0.5, 0.25]] * 3)
    for size in [(16, 20), (50, 50)]:
        expected = interpolate(CLEAN, size, mode="bilinear", antialias=True)
        torch.testing.assert_close(resized_crops(whole, CLEAN, size), expected)
    torch.testing.assert_close(resized_crops(part, CLEAN, (18, 10)), CLEAN[..., 9:27, 20:30])


def test_boxes_fit_and_cover_the_range():
    top, left, height, width = random_boxes(torch.empty(2000, 0), (0.5, 0.9), seeded()).T
    assert min(top.min(), left.min()) >= -1e-6
    assert max((top + height).max(), (left + width).max()) <= 1 + 1e-6
    assert [*map(float, (height * width).aminmax())] == pytest.approx([0.5, 0.9], abs=0.01)
    assert [*map(float, (width / height).aminmax())] == pytest.approx([3 / 4, 4 / 3], abs=0.01)


def test_the_dct_is_scipys():
    ours = dct_matrix(36, CLEAN.device) @ CLEAN @ dct_matrix(40, CLEAN.device).T
    torch.testing.assert_close(ours, torch.from_numpy(dctn(CLEAN.numpy(), axes=(2, 3), norm="ortho")))


def test_cluster_centres_are_means_of_their_nearest_tokens():
    tokens = torch.randn(2, 40, 4, generator=seeded()).requires_grad_()
    centres = cluster_means(tokens, 3, 30, seeded())
    for points, found in zip(tokens, centres, strict=True):
        nearest = torch.cdist(points, found).argmin(dim=1)
        torch.testing.assert_close(found, torch.stack([points[nearest == k].mean(dim=0) for k in range(3)]))
    assert torch.autograd.grad(centres.sum(), tokens)[0].min() > 0


def test_transport_has_uniform_marginals_and_finds_the_matching():
    order = torch.tensor([2, 0, 3, 1])
    plan = transport_plan(
        torch.eye(4)[None, order] * 0.6 + 0.2 * torch.rand(1, 4, 4, generator=seeded()), 100
    )
    for axis in (1, 2):
        torch.testing.assert_close(plan.sum(dim=axis), torch.full((1, 4), 0.25), atol=1e-3, rtol=0)
    assert torch.equal(plan[0].argmax(dim=1), order)
