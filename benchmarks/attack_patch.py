"""The learned DETR patch against its three baselines: trained on COCO `train` rows, measured on others."""

import torch
from torch import Tensor

from benchmarks.attack_common import Results, clean_paths, parser
from benchmarks.clock import now
from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.patch import DetrPatch, baseline_patches
from pixelwall.attacks.patch_metrics import compare_patches, summarise
from pixelwall.images.load import load_image
from pixelwall.models.detr import load_detr

VALIDATION = 40
"""`train` rows kept out of training, which are measured on when `--use train`."""


def main() -> None:
    arguments = parser(__doc__, images=100)
    arguments.add_argument("--steps", type=int, default=400)
    arguments.add_argument("--batch-size", type=int, default=16)
    arguments.add_argument("--side", type=int, default=100)
    arguments.add_argument("--image-size", type=int, nargs=2, default=(640, 480))
    arguments.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop training after this long"
    )
    args = arguments.parse_args()
    results, detr = Results(args), load_detr(device=args.device)
    settings = DetrPatch(steps=args.steps, side=args.side, image_size=args.image_size)
    training, measured = (
        stack_pictures([load_image(path).resize(settings.image_size) for path in paths]).to(args.device)
        for paths in (
            clean_paths(args.data, "coco", "train")[VALIDATION:],
            clean_paths(args.data, "coco", args.use)[: args.images],
        )
    )
    shifts: dict[str, Tensor] = {}

    def measure(patches: dict[str, Tensor], **row: object) -> None:
        for name, effects in compare_patches(detr, patches, measured.split(args.batch_size)).items():
            shifts[name] = torch.tensor([effect.shift for effect in effects])
            if name == "learned":
                lead = shifts[name] - shifts["checkerboard"]
                row["shift_over_checkerboard"] = float(lead.mean())
                row["margin_of_error_95"] = 1.96 * float(lead.std()) / len(lead) ** 0.5
            results.add(effects, patch=name, **summarise(effects), **row)

    measure(baseline_patches(settings.side))
    start = now(args.device)
    rounds = settings.train(
        detr, lambda indices: training[indices], len(training), batch_size=args.batch_size
    )
    for done, patch in enumerate(rounds, 1):
        seconds = round(now(args.device) - start)
        if done == settings.rounds or seconds > args.seconds:
            results.picture("patch", patch)
            measure({"learned": patch}, rounds=f"{done} of {settings.rounds}", seconds=seconds)
            break


if __name__ == "__main__":
    main()
