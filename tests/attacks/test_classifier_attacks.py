import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from pixelwall import ModelError, UsageError
from pixelwall.attacks.base import Attack, Task
from pixelwall.attacks.fab import step_to_plane
from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.harness import run_attack
from pixelwall.attacks.loop import Stepper
from pixelwall.attacks.methods import make_attack
from pixelwall.attacks.minimal import survive_rounding
from pixelwall.attacks.region import Region, norms, to_8bit
from tests.attacks.digits import digits

ATTACKS = ["fgsm", "bim", "pgd", "mim", "eot-pgd", "cw", "apgd", "apgd-t", "fab", "deepfool", "square"]
MINIMAL = ["cw", "fab", "deepfool"]


def attack(name, *, eps=24 / 255, mask=None, seed=0, **changes):
    model, clean, labels = digits()
    quick = {"square": {"steps": 200}, "cw": {"c": 5}}.get(name, {})
    return run_attack(
        make_attack(name, quick | changes), Misclassify(model, labels), clean, eps=eps, mask=mask, seed=seed
    )


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_fools_the_model_on_8_bit_images_within_budget(name):
    model, clean, labels = digits()
    outcome = attack(name)
    saved = outcome.levels / 255
    assert torch.equal(outcome.success, model(saved).argmax(dim=1) != labels)
    assert outcome.success.float().mean() >= 0.85
    assert torch.equal(outcome.linf, (norms(saved - clean, torch.inf).flatten() * 255).round().long())
    assert outcome.linf.max() <= 24
    assert torch.equal(outcome.levels, attack(name).levels)


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_keeps_to_a_mask_and_to_each_images_budget(name):
    clean, mask, budgets = digits()[1], torch.zeros(1, 1, 12, 12, dtype=torch.bool), torch.arange(32)
    mask[..., 2:9, 3:] = True
    outcome = attack(name, eps=budgets / 255, mask=mask)
    assert (outcome.linf <= budgets).all()
    assert not ((outcome.pixels != clean) & ~mask).any()
    assert outcome.success.any()


def test_controls():
    assert torch.equal(attack("none").pixels, digits()[1])
    assert not attack("none").success.any()
    noise = attack("noise")
    assert noise.success.float().mean() < 0.2
    assert (noise.pixels - digits()[1]).std() * 255 == pytest.approx(11.5, abs=0.5)
    assert not torch.equal(noise.pixels, attack("noise", seed=1).pixels)


@pytest.mark.parametrize("name", ["pgd", "mim", "apgd", "cw", "square"])
def test_targeted(name):
    model, clean, labels = digits()
    goal = Misclassify(model, (labels + 3) % 10, targeted=True)
    outcome = run_attack(make_attack(name, {"steps": 300 if name == "square" else 40}), goal, clean, eps=0.25)
    assert (model(outcome.pixels).argmax(dim=1) == goal.labels).float().mean() > 0.8


@pytest.mark.parametrize("name", ["pgd", "apgd"])
def test_stopping_early_succeeds_as_often_for_less(name):
    model, clean, labels = digits()
    spent, successes = [], []
    for stop_early in (False, True):
        rows = []
        with model.register_forward_hook(lambda _, __, logits, rows=rows: rows.append(len(logits))):
            successes.append(attack(name, eps=7 / 255, steps=20, stop_early=stop_early).success)
        spent.append(sum(rows))
    assert 0 < successes[0].sum() < len(clean) == len(labels)
    assert (successes[1] >= successes[0]).all()
    assert spent[1] < 0.7 * spent[0]


def test_a_saturated_softmax_does_not_pass_for_robustness():
    model, clean, labels = digits()
    goal = Misclassify(lambda pixels: 1000 * model(pixels), labels)
    assert run_attack(make_attack("bim"), goal, clean, eps=24 / 255).success.float().mean() > 0.9


@pytest.mark.parametrize("name", MINIMAL)
def test_a_change_under_half_a_grey_level_is_not_lost_to_rounding(name):
    clean = to_8bit(torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)))
    weights = torch.randn(3 * 32 * 32, generator=torch.Generator().manual_seed(1))
    labels = torch.zeros(4, dtype=torch.long)

    def model(pixels):
        nearest = torch.cdist(pixels.flatten(1), clean.flatten(1)).argmin(dim=1)
        lead = (pixels - clean[nearest]).flatten(1) @ weights - 0.2
        return torch.stack([-lead, lead], dim=1)

    assert run_attack(make_attack(name), Misclassify(model, labels), clean).success.all()


def test_an_error_in_a_pocket_that_no_multiple_of_the_change_reaches_survives_rounding():
    clean = torch.full((2, 3, 1, 1), 100 / 255)

    def model(pixels):
        x, y, _ = ((pixels - clean[:1]) * 255).flatten(1).T
        lead = 0.1 - (x - 2.4).abs() + y
        return torch.stack([torch.zeros_like(lead), lead], dim=1)

    found = clean.clone()
    found[:, 0, 0, 0] += torch.tensor([2.4, 1.4]) / 255  # The second never met the goal, so gets no help.
    task = Task(Misclassify(model, torch.zeros(2).long()), Region.around(clean, 8 / 255), torch.Generator())
    assert task.goal.judge(to_8bit(survive_rounding(task, found))).achieved.tolist() == [True, False]


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize("eps", [4 / 255, 7 / 255])
def test_matches_torchattacks_image_by_image(name, eps):
    pytest.importorskip("torchattacks")
    from benchmarks.attack_peers import compare

    model, clean, labels = digits()
    # Softened, since their cross-entropy loses part of its gradient once a probability rounds to one.
    softened = torch.nn.Sequential(model, torch.nn.Linear(10, 10, bias=False)).eval().requires_grad_(False)
    softened[1].weight.copy_(torch.eye(10) / 4)
    result = compare(name, softened, clean[:12], labels[:12], eps=eps, queries=200)
    assert result["only_theirs"] <= (1 if name == "square" else 0)
    if name in MINIMAL:
        assert result["norm_ratio"] <= 1.03
    if name in ("fgsm", "bim", "mim"):
        assert result["equal_values"] > 0.99


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0, 1), st.sampled_from([-5.0, 0.3, 7.0, float("nan"), float("inf")]))
def test_the_harness_enforces_the_budget_whatever_is_proposed(eps, value):
    class Cheat(Attack):
        def propose(self, task: Task):
            return torch.full_like(task.region.clean, value)

    model, clean, labels = digits()
    outcome = run_attack(Cheat(), Misclassify(model, labels), clean, eps=eps)
    assert (outcome.levels.int() - (clean * 255).round()).abs().max() <= eps * 255 + 1e-3
    assert torch.equal(outcome.levels / 255, outcome.pixels)


def test_fabs_projection_solves_the_linear_programme():
    generator = torch.Generator().manual_seed(0)
    start, normal = (
        to_8bit(torch.rand(6, 3, 3, 3, generator=generator)),
        torch.randn(6, 3, 3, 3, generator=generator),
    )
    lead = torch.tensor([-6, -2, -0.1, 0.1, 2, 6]).view(-1, 1, 1, 1)
    steps = step_to_plane(start, normal, lead, Region.around(start, 1))
    torch.testing.assert_close((steps * normal).sum(dim=(1, 2, 3)), -lead.flatten())
    within_radius = torch.cat([torch.cat([torch.eye(27), -torch.eye(27)]), -torch.ones(54, 1)], dim=1)
    for x, w, gap, step in zip(
        start.flatten(1).tolist(), normal.flatten(1).tolist(), lead, steps, strict=True
    ):
        bounds = [(-value, 1 - value) for value in x] + [(0, 1)]
        best = linprog([0] * 27 + [1], within_radius.numpy(), [0] * 54, [[*w, 0]], [-gap.item()], bounds)
        assert step.abs().max().item() == pytest.approx(best.fun, rel=1e-4)


def test_the_adam_update_is_torchs():
    directions = torch.randn(5, 1, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    point, stepper = torch.zeros(1, 3, 2, 2, requires_grad=True), Stepper("adam")
    optimiser = torch.optim.Adam([point], lr=1, maximize=True)
    for direction in directions:
        point.grad = direction
        optimiser.step()
    torch.testing.assert_close(sum(map(stepper, directions)), point.detach())


def test_misuse_is_named():
    model, clean, labels = digits()
    goal, pgd = Misclassify(model, labels), make_attack("pgd")
    for call, message in [
        (lambda: run_attack(pgd, goal, clean, eps=16), "16 / 255"),
        (lambda: run_attack(pgd, goal, clean, eps=[0.1, 0.2]), "each of 32 images"),
        (lambda: run_attack(pgd, goal, clean * 2 - 1), "normalise them inside"),
        (lambda: run_attack(pgd, goal, clean[0]), "B,3,H,W"),
        (lambda: run_attack(make_attack("foa"), goal, clean), "needs a MatchFeatures"),
        (lambda: run_attack(make_attack("fab"), Misclassify(model, labels, True), clean), "its own class"),
        (lambda: make_attack("pdg"), "choose from fgsm"),
        (lambda: make_attack("pgd", {"stpes": 1}), "no setting 'stpes'"),
        (lambda: make_attack("pgd", {"steps": 0}), "steps"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda labels: labels.tolist(), "tensor of class numbers"),
        (lambda labels: labels.float(), "tensor of class numbers"),
        (lambda labels: labels * 0 + 10, "label 10 for a model with 10 classes"),
        (lambda labels: labels * 0 - 1, "label -1"),
    ],
)
def test_labels_that_are_not_the_models_classes_are_named(spoil, message):
    model, clean, labels = digits()
    with pytest.raises(UsageError, match=message):
        run_attack(make_attack("fgsm", {}), Misclassify(model, spoil(labels)), clean)


def test_too_few_labels_and_a_broken_model_never_count_as_success():
    model, clean, labels = digits()
    with pytest.raises(UsageError, match="labels of shape"):
        run_attack(make_attack("fgsm", {}), Misclassify(model, labels[:1]), clean)
    with pytest.raises(ModelError, match="not numbers"):
        run_attack(make_attack("fgsm", {}), Misclassify(lambda x: model(x) * torch.nan, labels), clean)
