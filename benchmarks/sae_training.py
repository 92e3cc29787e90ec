"""SAE training speed against sparsify, on the same tokens, and a check that each reads the other's folders.

    pip install eai-sparsify
    python -m benchmarks.sae_training IMAGES [--device cuda --latents 32768 --k 64 --batch 4096]
    SPARSIFY_DISABLE_TRITON=1 python -m benchmarks.sae_training IMAGES      (without a GPU)

Tokens are DINOv2-small's block 2 on up to 200 images; a tenth of the images are held out. sparsify's step is
its Trainer's, without the language model, for both of its usual optimisers. Its Adam has the warm-up
shortened to a tenth of the run.
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from schedulefree import ScheduleFreeWrapper
from sparsify import SparseCoder, SparseCoderConfig
from sparsify.sign_sgd import SignSGD
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from benchmarks.clock import now
from pixelwall.images.load import load_image
from pixelwall.images.walk import find_images
from pixelwall.models.loading import load_model
from pixelwall.sae.files import load_saes, save_saes
from pixelwall.sae.trainer import SaeConfig, SaeTrainer, shuffled_batches

Run = tuple[Callable[[Tensor], None], Callable[[], Any]]
"""A step, and a way to get the finished SAE."""


def ours(example: Tensor, args: argparse.Namespace) -> Run:
    trainer = SaeTrainer(
        example.shape[1], SaeConfig(latents=args.latents, k=args.k, steps=args.steps), example.device
    )
    return trainer.step, trainer.result


def theirs(example: Tensor, args: argparse.Namespace, optimiser_name: str, rate: float | None = None) -> Run:
    sae = SparseCoder(example.shape[1], SparseCoderConfig(num_latents=args.latents, k=args.k), example.device)
    sae.b_dec.data = example.mean(0)
    scale, schedule = (args.latents / 2**14) ** -0.5, None
    if optimiser_name == "signum":
        optimiser = ScheduleFreeWrapper(SignSGD(sae.parameters(), lr=5e-3 * scale), momentum=0.95)
        optimiser.train()
    else:
        optimiser = torch.optim.Adam(sae.parameters(), rate or 2e-4 * scale)
        schedule = get_linear_schedule_with_warmup(optimiser, args.steps // 10, args.steps)

    def step(tokens: Tensor) -> None:
        sae.set_decoder_norm_to_unit_norm()
        sae(tokens).fvu.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()
        if schedule:
            schedule.step()

    def finish() -> Any:
        if optimiser_name == "signum":
            optimiser.eval()
        return sae

    return step, finish


@torch.no_grad()
def rebuild(sae: Any, tokens: Tensor) -> Tensor:
    return sae.decode(*sae.encode(tokens)[:2]) if isinstance(sae, SparseCoder) else sae(tokens)


def check_layout(mine: Any, peer: Any, tokens: Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_saes({"ours": mine}, folder)
        peer.save_to_disk(Path(folder, "theirs"))
        read_by_them = SparseCoder.load_many(folder, local=True, device=tokens.device)["ours"]
        read_by_us = load_saes(folder)["theirs"].to(tokens.device)
        for what, first, second in (
            ("sparsify reads ours", mine, read_by_them),
            ("we read sparsify's", peer, read_by_us),
        ):
            gap = (rebuild(first, tokens) - rebuild(second, tokens)).abs().max()
            print(f"{what}: largest difference {gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--device")
    for name, default in (("latents", 4096), ("k", 32), ("batch", 1024), ("steps", 200)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    adapter = load_model("facebook/dinov2-small", device=args.device)
    pictures = map(load_image, islice(find_images(args.images), 200))
    tokens = torch.cat(
        [adapter.activations([picture], ["vision.2"])[0]["vision.2"] for picture in pictures]
    ).float()
    held_out, train = (part.flatten(0, 1) for part in tokens.tensor_split([len(tokens) // 10]))
    torch.set_float32_matmul_precision(
        "high" if train.is_cuda else "highest"
    )  # As sparsify sets it for a GPU.
    torch.manual_seed(0)
    example = train[torch.randperm(len(train))[: args.batch]]
    runs = {
        "pixelwall": ours(example, args),
        "sparsify, signum (its default)": theirs(example, args, "signum"),
        "sparsify, Adam at 3e-3": theirs(example, args, "adam", 3e-3),
    }
    seconds = dict.fromkeys(runs, 0.0)
    for number, batch in enumerate(shuffled_batches(train, args.batch, args.steps, 0)):
        for name, (step, _) in runs.items():
            start = now(train.device)
            step(batch)
            seconds[name] += (now(train.device) - start) * (
                number >= 5
            )  # Kernels compile on the first steps.
    saes = {name: finish() for name, (_, finish) in runs.items()}
    print(f"{train.device}, {torch.get_num_threads()} threads")
    print("| trainer | tokens a second | explained variance |\n|---|---|---|")
    for name, sae in saes.items():
        explained = (
            1
            - (rebuild(sae, held_out) - held_out).square().sum()
            / (held_out - held_out.mean(0)).square().sum()
        )
        print(f"| {name} | {(args.steps - 5) * args.batch / seconds[name]:,.0f} | {explained:.1%} |")
    check_layout(*list(saes.values())[:2], held_out[:256])


if __name__ == "__main__":
    main()
