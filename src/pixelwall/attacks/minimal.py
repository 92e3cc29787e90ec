"""What the attacks that look for the smallest change have in common."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from pixelwall.attacks.base import Attack, Task
from pixelwall.attacks.goals import Misclassify
from pixelwall.attacks.loop import gradient_of
from pixelwall.attacks.region import Region, choose, norms, to_8bit, unit

GROWTH, GROWTH_ROUNDS, BISECTIONS = 1.3, 16, 4


class MinimalAttack(Attack):
    """Searches among real-valued images, then rescales the change until it works on 8 bits.

    The smallest change is often under half a grey level everywhere, so plain rounding would erase it.
    """

    @abstractmethod
    def search(self, task: Task) -> Tensor:
        """The nearest real-valued images found that meet the goal, else the last ones tried."""

    def propose(self, task: Task) -> Tensor:
        task = task.precise()
        return survive_rounding(task, self.search(task))


def survive_rounding(task: Task, pixels: Tensor) -> Tensor:
    """About the least multiple of each change that the goal's judge accepts once it is rounded."""
    region, change = task.region, pixels - task.region.clean
    result, largest = pixels.clone(), norms(change, torch.inf).flatten()
    failing, working = torch.zeros_like(largest), torch.full_like(largest, torch.inf)

    def attempt(rows: Tensor, scales: Tensor) -> None:
        trial = to_8bit(region.project(region.clean + scales.view(-1, 1, 1, 1) * change))[rows]
        met = task.goal.take(rows).judge(trial).achieved
        result[rows[met]], working[rows[met]] = trial[met], scales[rows[met]]
        failing[rows[~met]] = scales[rows[~met]]

    first = (0.51 / 255 / largest.clamp_min(1e-12)).clamp_min(1)
    for round_ in range(GROWTH_ROUNDS):
        if len(rows := (working.isinf() & (largest > 0)).nonzero()[:, 0]):
            attempt(rows, first * GROWTH**round_)
    if len(rows := working.isfinite().nonzero()[:, 0]):
        for _ in range(BISECTIONS):
            attempt(rows, (failing + working) / 2)
    if len(rows := working.isinf().nonzero()[:, 0]):
        rows = rows[task.goal.take(rows)(pixels[rows]).margin > 0]
    if len(rows):
        result[rows] = _walk_back(task.take(rows), pixels[rows])
    return result


def _walk_back(task: Task, pixels: Tensor) -> Tensor:
    """Ever longer steps up the gradient, on 8 bits, for images that meet the goal only unrounded.

    A ViT's nearest error often lies in a pocket, which no rounded multiple of the change falls in.
    """
    pixels, rows = to_8bit(pixels), torch.arange(len(pixels), device=pixels.device)
    for round_ in range(GROWTH_ROUNDS):
        part = task.take(rows)
        slope = gradient_of(part.goal.gain, pixels[rows])
        pixels[rows] = to_8bit(
            part.region.project(pixels[rows] + GROWTH**round_ / 255 * unit(slope, torch.inf))
        )
        if not len(rows := rows[~part.goal.judge(pixels[rows]).achieved]):
            break
    return pixels


class Boundary(NamedTuple):
    """A linear model of each image's nearest decision boundary."""

    normal: Tensor
    """[B,3,H,W]: the gradient of the rival's lead."""
    lead: Tensor
    """[B,1,1,1]: the rival's logit minus the label's."""


def nearest_boundary(
    goal: Misclassify, pixels: Tensor, region: Region, candidates: int, dual: int
) -> Boundary:
    """Among the `candidates` likeliest wrong classes, moving only values that `region` leaves free.

    `dual` is the norm for gradients: 2 for distances in L2, 1 for distances in L-infinity.
    """
    with torch.enable_grad():
        pixels = pixels.detach().requires_grad_()
        own, others = goal.split(goal.model(pixels).float())
        leads = others.topk(min(candidates, others.shape[1] - 1), dim=1).values - own[:, None]
        totals = leads.sum(dim=0).unbind()
    leads, free = leads.detach(), region.upper > region.lower
    normal, lead = torch.zeros_like(pixels), torch.zeros_like(leads[:, 0])
    nearest = torch.full_like(lead, torch.inf)
    for total, rival_lead in zip(totals, leads.T, strict=True):
        gradient = torch.autograd.grad(total, pixels, retain_graph=True)[0] * free
        distance = rival_lead.abs() / norms(gradient, dual).flatten()
        nearer = distance < nearest
        normal, lead = choose(nearer, gradient, normal), rival_lead.where(nearer, lead)
        nearest = torch.fmin(distance, nearest)
    return Boundary(normal, lead.view(-1, 1, 1, 1))
