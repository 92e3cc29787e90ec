"""What a patch does to DETR's detections."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from pixelwall.attacks.patch import paste, random_placements
from pixelwall.attacks.region import to_8bit
from pixelwall.models.detr import Detections, Detr

CONFIDENT = 0.9
SAME_BOX_IOU = 0.5


class Effect(NamedTuple):
    """One patch on one image. A detection is a query with confidence over 0.9."""

    count_before: int
    count_after: int
    suppressed: int
    """Clean detections that no patched detection overlaps with an IoU of 0.5."""
    shift: float
    """The summed L1 distance between box centres, in shares of the image, under the closest matching."""
    query_shift: float
    """The same, following each clean detection's own query, so that a suppressed box still counts."""
    entropy: float
    """Of the class probabilities, in nats, averaged over all queries."""


def effects(clean: Detections, patched: Detections) -> list[Effect]:
    clean, patched = (Detections(each.logits.cpu(), each.boxes.cpu()) for each in (clean, patched))
    entropies = torch.special.entr(patched.logits.softmax(dim=2)).sum(dim=2).mean(dim=1)
    was_found, is_found = clean.confidence > CONFIDENT, patched.confidence > CONFIDENT
    results = []
    for row, (was, now) in enumerate(zip(was_found, is_found, strict=True)):
        before, after = clean.boxes[row, was], patched.boxes[row, now]
        overlaps = box_iou(*(box_convert(boxes, "cxcywh", "xyxy") for boxes in (before, after)))
        distances = (before[:, None, :2] - after[:, :2]).abs().sum(dim=2).numpy()
        results.append(
            Effect(
                count_before=len(before),
                count_after=len(after),
                suppressed=int((overlaps < SAME_BOX_IOU).all(dim=1).sum()),
                shift=float(distances[linear_sum_assignment(distances)].sum()),
                query_shift=float((patched.boxes[row, was] - before)[:, :2].abs().sum()),
                entropy=float(entropies[row]),
            )
        )
    return results


@torch.no_grad()
def compare_patches(
    detr: Detr, patches: Mapping[str, Tensor], batches: Iterable[Tensor], *, seed: int = 0
) -> dict[str, list[Effect]]:
    """Each patch's effect on each 8-bit image, all in the same placements, beside the control `none`."""
    generator = torch.Generator(detr.device).manual_seed(seed)
    side = next(iter(patches.values())).shape[3]
    results: dict[str, list[Effect]] = {name: [] for name in ("none", *patches)}
    for batch in batches:
        pixels = batch.to(detr.device)
        clean, placements = detr(pixels), random_placements(pixels, side, generator)
        results["none"] += effects(clean, clean)
        for name, patch in patches.items():
            results[name] += effects(clean, detr(to_8bit(paste(patch.to(detr.device), pixels, placements))))
    return results


def summarise(per_image: list[Effect]) -> dict[str, float]:
    """Means over the images, except `suppression`, which is a share of all clean detections."""
    means = dict(zip(Effect._fields, torch.tensor(per_image).double().mean(dim=0).tolist(), strict=True))
    suppression = means.pop("suppressed") / max(means.pop("count_before"), 1e-9)
    return means | {"suppression": suppression}
