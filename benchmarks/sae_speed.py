"""SAEgis at the paper's size on random weights of Qwen2.5-VL-3B's shape, against a plain transcription.

    python -m benchmarks.sae_speed [--device cuda] [--images 32] [--repeats 3]

Needs no download. The plain version encodes densely and takes `topk`, in the same precision.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig, Qwen2VLImageProcessor

from benchmarks.clock import now
from pixelwall.detectors.from_sae import count_scorer, row_scorer
from pixelwall.models.adapter import Adapter
from pixelwall.models.loading import family_of
from pixelwall.models.preprocessing import settings_of
from pixelwall.models.runtime import fast_dtype, pick_device
from pixelwall.models.tap import Tap
from pixelwall.sae.topk import TopKSae

LATENTS, K, FEATURES = 32_768, 64, 256
WIDTHS = {"vision.0.mlp": 1280, "vision.10.mlp": 1280, "projector": 2048}
GRID, TEXT_TOKENS = 32, 24
"""A 448 px image is 32 x 32 patches and 256 tokens; the chat template and prompt add 24."""


def random_model(device: torch.device, dtype: torch.dtype) -> Any:
    vision = {"hidden_size": 1280, "out_hidden_size": 2048}
    text = {"hidden_size": 2048, "intermediate_size": 11_008, "num_hidden_layers": 36, "vocab_size": 151_936}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = Qwen2_5_VLConfig(vision_config=vision, text_config={**text, "rope_parameters": rope})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.lm_head.weight = model.get_input_embeddings().weight
    shared: dict[Any, Tensor] = {}
    for module in model.modules():
        for name, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            # On a CPU, blocks share weights to fit in memory. One block is still larger than the cache.
            key = (name, empty.shape, empty.dtype) if device.type == "cpu" else empty
            if key not in shared:
                values = torch.empty_like(empty, device=device)
                shared[key] = values.normal_(std=0.02) if empty.ndim > 1 else values.fill_(name != "bias")
            is_parameter = isinstance(empty, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(shared[key], False) if is_parameter else shared[key])
    return model.eval()


def plain_count(saes: dict[str, TopKSae], selected: dict[str, Tensor], found: dict[str, Any]) -> Tensor:
    counts = []
    for layer, sae in saes.items():
        values, indices = sae.encoder(found[layer] - sae.b_dec).topk(K, sorted=False)
        counts.append(((values > 0) & selected[layer][indices]).sum(-1).float().mean(-1))
    return torch.stack(counts).mean(0)


def measure(jobs: dict[str, Callable[[], Any]], device: torch.device, repeats: int) -> dict[str, float]:
    """Median milliseconds, taking turns so that a busy moment hits every job alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats + (device.type == "cuda")):
        for name, job in jobs.items():
            start = now(device)
            job()
            times[name].append(1000 * (now(device) - start))
    return {name: round(statistics.median(values[-repeats:]), 3) for name, values in times.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--images", type=int, help="32 on a GPU, 1 on a CPU")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    device = pick_device(args.device)
    dtype, images = fast_dtype(device), args.images or (32 if device.type == "cuda" else 1)
    torch.manual_seed(0)
    model = random_model(device, dtype)
    adapter = Adapter(family_of(model), settings_of(Qwen2VLImageProcessor()), "random")
    points = [adapter.family.point(layer) for layer in WIDTHS]
    with torch.device(device):
        saes = {layer: TopKSae(width, LATENTS, K).to(dtype) for layer, width in WIDTHS.items()}
        for sae in saes.values():
            del sae.W_dec
        features = {layer: torch.randperm(LATENTS)[:FEATURES] for layer in WIDTHS}
        selected = {layer: torch.isin(torch.arange(LATENTS), chosen) for layer, chosen in features.items()}
        exact, rows = (build(saes, features).to(dtype) for build in (count_scorer, row_scorer))
        pixels = {
            "pixel_values": torch.randn(images * GRID**2, 3 * 2 * 14 * 14, dtype=dtype),
            "image_grid_thw": torch.tensor([[1, GRID, GRID]] * images),
        }
        ids = torch.full((images, GRID**2 // 4 + TEXT_TOKENS), 100)
    ids[:, 15 : 15 + GRID**2 // 4] = model.config.image_token_id
    prompts = pixels | {"input_ids": ids, "mm_token_type_ids": (ids == model.config.image_token_id).int()}

    def plain_scan() -> Tensor:
        found: dict[str, Any] = {}
        with Tap(adapter.family, points, prompts, found.update):
            model(**prompts, logits_to_keep=1)
        return plain_count(saes, selected, found)

    def exact_without_triton() -> Tensor:
        with mock.patch("pixelwall.sae.topk._kernel_works", lambda *_: False):
            return exact.score(found)

    found: dict[str, Any] = adapter.read(pixels, points)
    stage = measure(
        {
            "plain": lambda: plain_count(saes, selected, found),
            "matrix products alone": lambda: [sae.encoder(found[layer]).shape for layer, sae in saes.items()],
            "exact": lambda: exact.score(found),
            **({"exact, without Triton": exact_without_triton} if device.type == "cuda" else {}),
            "k-row": lambda: rows.score(found),
        },
        device,
        9 if device.type == "cuda" else 3,
    )
    print(f"SAE stage, ms: {stage}", file=sys.stderr, flush=True)
    early = {layer: saes[layer] for layer in list(WIDTHS)[:2]}
    early_rows = row_scorer(early, features).to(device, dtype)
    scan = measure(
        {
            "plain": plain_scan,
            "exact": lambda: exact.score(adapter.read(pixels, points)),
            "k-row": lambda: rows.score(adapter.read(pixels, points)),
            "k-row without the projector": lambda: early_rows.score(adapter.read(pixels, points[:2])),
        },
        device,
        args.repeats,
    )
    expected = plain_count(saes, selected, found)
    report = {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} threads",
        "dtype": str(dtype),
        "images": images,
        "exact path's largest relative difference (ties)": float(
            ((exact.score(found) - expected) / expected).abs().max()
        ),
    }
    for name, times in (("SAE stage", stage), ("whole scan", scan)):
        report[name] = {
            job: {"ms": ms, "speed-up": round(times["plain"] / ms, 2)} for job, ms in times.items()
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
