"""Training SAEs, fitting a detector to a model, and running it inside that model."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.sae_speed import GRID, LATENTS, WIDTHS, Contenders, K, whole_scan
from benchmarks.suite.bench import Bench, Row
from pixelwall import load_image, protect
from pixelwall.detectors.detector import Detector
from pixelwall.fitting.options import FitOptions
from pixelwall.fitting.recipe import Recipe, fit
from pixelwall.models.adapter import Adapter
from pixelwall.models.loading import load_model
from pixelwall.sae.topk import TopKSae
from pixelwall.sae.trainer import SaeConfig, SaeTrainer

MODEL, LAYER = "facebook/dinov2-small", "vision.2"
METHOD, FPR, SAE_STEPS = "saegis-before-topk", 0.1, 20
SIZES = ((4096, 32), (LATENTS, K))


def train_sae(bench: Bench) -> Iterator[Row]:
    clean = _images(bench)[0]
    with torch.no_grad():
        found = _adapter().activations([load_image(path) for path in clean[:4]], [LAYER])
    tokens = torch.cat([image[LAYER][0] for image in found]).float()
    for latents, k in SIZES:
        ours = SaeTrainer(tokens.shape[1], SaeConfig(latents=latents, k=k), bench.device).step
        name = f"a step of {len(tokens):,} tokens, {latents:,} latents"
        peer, step = _other_trainer(tokens, latents, k)
        yield bench.versus("Python", name, partial(ours, tokens), peer, partial(step, tokens), 3)
    options = ("--model", MODEL, "--layers", LAYER, "--steps", SAE_STEPS)
    name = f"{len(clean)} images, {SAE_STEPS} steps"
    yield bench.command(name, "train-sae", bench.linked(clean), *options, out="saes")


def fit_detector(bench: Bench) -> Iterator[Row]:
    adapter, (clean, attacked) = _adapter(), _images(bench)

    @torch.no_grad()
    def passes() -> None:
        for path in (*clean, *attacked):
            adapter.model(**adapter.inputs([load_image(path)]))

    name = f"`{METHOD}` on DINOv2-small, {len(clean) + len(attacked)} images"
    times = bench.times({"passes": passes, "fit": partial(_fit, bench)}, warm_up=False)
    yield Row("Python", name, times["fit"], "the model's pass over them", times["passes"])
    folders = ("--clean", bench.linked(clean), "--attacked", bench.linked(attacked))
    options = ("--model", MODEL, "--method", METHOD, "--fpr", FPR, "--sae-steps", SAE_STEPS)
    yield bench.command(name, "fit", *folders, *options, out="detector")


def protect_model(bench: Bench) -> Iterator[Row]:
    adapter = _adapter()
    guard, picture = protect(adapter.model, _fit(bench), action="log"), load_image(_images(bench)[0][0])
    for count, repeats in ((1, 15), (16, 3)):
        plain = torch.no_grad()(partial(adapter.model, **adapter.inputs([picture] * count)))

        def guarded(plain: Callable[[], object] = plain) -> None:
            with guard:
                plain()

        name = f"DINOv2-small, batch of {count}"
        yield bench.versus("Python", name, guarded, "the model unguarded", plain, repeats)


@torch.no_grad()
def saegis(bench: Bench) -> Iterator[Row]:
    """On random weights of Qwen2.5-VL-3B's shape, for one image of 448 px."""

    def rows(name: str, times: dict[str, float]) -> Iterator[Row]:
        for path in ("exact", "k-row"):
            yield Row("Python", f"{name}, {path}", times[path], "plain PyTorch", times["plain"])

    for latents, k in SIZES:
        contenders = Contenders.random(WIDTHS, latents, k, bench.device)
        found = {
            layer: torch.randn(1, GRID**2 // (4 if layer == "projector" else 1), width).to(
                bench.device, contenders.dtype
            )
            for layer, width in WIDTHS.items()
        }
        yield from rows(f"three SAEs of {latents:,}", bench.times(contenders.jobs(found), 3))
    if not bench.quick:
        yield from rows("the whole scan", bench.times(whole_scan(contenders, 1)[0], warm_up=False))


@cache
def _adapter() -> Adapter:
    return load_model(MODEL)


def _images(bench: Bench) -> tuple[list[Path], list[Path]]:
    count = 8 if bench.quick else 50
    return bench.paths("nips17/clean", "train", 3 * count), bench.paths("nips17/foa", "dev", count)


def _fit(bench: Bench) -> Detector:
    recipe = Recipe(method=METHOD, fpr=FPR, options=FitOptions(sae=SaeConfig(steps=SAE_STEPS)))
    return fit(_adapter(), *_images(bench), recipe).detector


def _other_trainer(tokens: Tensor, latents: int, k: int) -> tuple[str, Callable[[Tensor], None]]:
    if find_spec("sparsify"):
        from benchmarks.sae_training import theirs

        return "sparsify", theirs(tokens, Namespace(latents=latents, k=k), "signum")[0]
    sae = TopKSae(tokens.shape[1], latents, k).to(tokens.device).requires_grad_()
    optimiser = torch.optim.Adam(sae.parameters())

    def step(batch: Tensor) -> None:
        dense = sae.encoder(batch - sae.b_dec)
        values, indices = dense.topk(k, sorted=False)
        rebuilt = torch.zeros_like(dense).scatter(1, indices, values) @ sae.W_dec + sae.b_dec
        (rebuilt - batch).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return "plain PyTorch", step
