"""SAEgis at the paper's size on random weights of Qwen2.5-VL-3B's shape, against a plain transcription.

    python -m benchmarks.sae_speed [--device cuda] [--images 32] [--repeats 3]

Needs no download. The plain version encodes densely and takes `topk`, in the same precision.
"""

import argparse
import json
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig, Qwen2VLImageProcessor

from benchmarks.clock import Jobs, race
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


class Contenders:
    """The plain count and both of ours, on the same SAEs and features."""

    def __init__(self, saes: dict[str, TopKSae], features: dict[str, Tensor], device: torch.device) -> None:
        self.device, self.dtype, self.features = device, fast_dtype(device), features
        self.saes = {layer: sae.to(device, self.dtype) for layer, sae in saes.items()}
        self.exact, self.rows = (
            build(self.saes, features).to(device, self.dtype) for build in (count_scorer, row_scorer)
        )

    @classmethod
    def random(cls, widths: dict[str, int], latents: int, k: int, device: torch.device) -> Self:
        torch.manual_seed(0)
        saes = {layer: TopKSae(width, latents, k) for layer, width in widths.items()}
        for sae in saes.values():
            del sae.W_dec
        return cls(saes, {layer: torch.randperm(latents)[:FEATURES].to(device) for layer in widths}, device)

    def plain(self, found: dict[str, Any]) -> Tensor:
        counts = []
        for (layer, sae), ours in zip(self.saes.items(), self.exact.per_layer, strict=True):
            values, indices = sae.encoder(found[layer] - sae.b_dec).topk(sae.k, sorted=False)
            counts.append(((values > 0) & ours.selected[indices]).sum(-1).float().mean(-1))
        return torch.stack(counts).mean(0)

    def jobs(self, found: dict[str, Any]) -> Jobs:
        return {
            "plain": lambda: self.plain(found),
            "exact": lambda: self.exact.score(found),
            "k-row": lambda: self.rows.score(found),
        }

    def agreement(self, found: dict[str, Any]) -> dict[str, float]:
        """A count is wrong if no way of breaking the ties at the plain top k's edge gives it."""
        tokens = tied = wrong = 0
        for layer, counts in self.exact(found).items():
            sae = self.saes[layer]
            for image, count in zip(found[layer], counts[..., 0], strict=True):
                latents = sae.encoder(image - sae.b_dec)
                kept, dropped = latents.topk(sae.k + 1).values[:, -2:].split(1, dim=1)
                own = latents[:, self.features[layer]]
                least, most = (((own > 0) & test).sum(1) for test in (own > dropped, own >= kept))
                tokens, tied = tokens + len(image), tied + int((least < most).sum())
                wrong += int(((count < least) | (count > most)).sum())
        scores = {"plain score": self.plain(found).mean(), "exact score": self.exact.score(found).mean()}
        return {"tokens": tokens, "tied": tied, "wrong": wrong} | {k: float(v) for k, v in scores.items()}


def speed_ups(times: dict[str, float]) -> dict[str, str]:
    return {job: f"{ms:,.2f} ms, {times['plain'] / ms:.2f}x" for job, ms in times.items()}


def whole_scan(contenders: Contenders, images: int) -> tuple[Jobs, dict[str, Any]]:
    """Each path from pixels to score, and the activations that they read."""
    device, dtype, exact, rows = contenders.device, contenders.dtype, contenders.exact, contenders.rows
    model = random_model(device, dtype)
    adapter = Adapter(family_of(model), settings_of(Qwen2VLImageProcessor()), "random")
    points = [adapter.family.point(layer) for layer in WIDTHS]
    with torch.device(device):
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
        return contenders.plain(found)

    early = {layer: contenders.saes[layer] for layer in list(WIDTHS)[:2]}
    early_rows = row_scorer(early, contenders.features).to(device, dtype)
    jobs = {
        "plain": plain_scan,
        "exact": lambda: exact.score(adapter.read(pixels, points)),
        "k-row": lambda: rows.score(adapter.read(pixels, points)),
        "k-row without the projector": lambda: early_rows.score(adapter.read(pixels, points[:2])),
    }
    return jobs, adapter.read(pixels, points)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--images", type=int, help="32 on a GPU, 1 on a CPU")
    parser.add_argument("--repeats", type=int, default=3, help="of the whole scan")
    args = parser.parse_args()
    device = pick_device(args.device)
    on_gpu = device.type == "cuda"
    contenders, images = Contenders.random(WIDTHS, LATENTS, K, device), args.images or (32 if on_gpu else 1)
    scans, found = whole_scan(contenders, images)

    def exact_without_triton() -> Tensor:
        with mock.patch("pixelwall.sae.topk._kernel_works", lambda *_: False):
            return contenders.exact.score(found)

    stages = {**contenders.jobs(found), **({"exact, without Triton": exact_without_triton} if on_gpu else {})}
    report = {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads",
        "dtype": str(contenders.dtype),
        "images": images,
        "SAE stage": speed_ups(race(stages, device, 9 if on_gpu else 5)),
        "whole scan": speed_ups(race(scans, device, args.repeats, warm_up=on_gpu)),
        "exact path": contenders.agreement(found),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
