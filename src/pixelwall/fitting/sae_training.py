"""Trains SAEs on a stream of activations: several layers from one pass, resumable, on one process or many.

The work is cut into rounds. A round reads a few images, keeps a bounded sample of their tokens and
trains on it. What a round does depends only on its number, so a run can go on from any checkpoint.
"""

import hashlib
import json
import math
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import NonNegativeFloat, PositiveInt
from safetensors import SafetensorError, safe_open
from torch import Tensor, distributed

from pixelwall.core.errors import DetectorError, UsageError
from pixelwall.core.settings import Settings
from pixelwall.firewall.probe import probe_picture
from pixelwall.fitting.observer import Observer
from pixelwall.models.adapter import Adapter
from pixelwall.models.attention import PROBE_PREFIX
from pixelwall.models.runtime import pick_device
from pixelwall.sae.files import save_saes
from pixelwall.sae.trainer import SaeConfig, SaeStats, SaeTrainer, shuffled_batches
from pixelwall.store.folder import atomic_file, write_atomic
from pixelwall.store.sae import layer_folders

CHECKPOINT = "checkpoint.safetensors"
REPORT = "training.json"
_GPU_BATCH = 8


class Stream(Settings):
    batch_tokens: PositiveInt = 1024
    """Tokens a step, on each process."""
    buffer_tokens: PositiveInt = 65_536
    """The most tokens held for one layer, on each process."""
    buffer_images: PositiveInt = 128
    """Images whose tokens are shuffled together, on each process."""
    epochs: PositiveInt = 1
    checkpoint_seconds: NonNegativeFloat = 60

    def default_steps(self, images: int) -> int:
        """Enough to see a full buffer about once a round."""
        tokens = images * self.epochs * self.buffer_tokens // self.buffer_images
        return max(SaeConfig().steps, tokens // (self.batch_tokens * _processes()))


def _processes() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


@contextmanager
def process_group(device: str | None) -> Iterator[torch.device]:
    """Joins the other processes started by torchrun or accelerate, if any. Yields this one's device."""
    place = pick_device(device)
    if distributed.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield place
        return
    if place.type == "cuda":
        place = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(place)
    distributed.init_process_group("nccl" if place.type == "cuda" else "gloo")
    try:
        yield place
    finally:
        distributed.destroy_process_group()


@torch.no_grad()
def train_saes(
    adapter: Adapter,
    images: Sequence[Path],
    layers: Sequence[str],
    out: Path,
    config: SaeConfig,
    stream: Stream,
    observer: Observer | None = None,
) -> dict[str, SaeStats]:
    """Writes one SAE a layer into `out`, going on from the checkpoint there if there is one."""
    observer = observer or Observer()
    if not images or not layers or any(layer.startswith(PROBE_PREFIX) for layer in layers):
        raise UsageError("training needs at least one image and one of the model's layers")
    if layer_folders(out) and not (out / CHECKPOINT).exists():
        raise UsageError(f"{out} already holds finished SAEs; choose another folder, or remove it")
    example = adapter.activations([probe_picture()], layers, max_views=1)[0]
    trainers = {layer: SaeTrainer(example[layer].shape[-1], config, adapter.device) for layer in layers}
    run = _describe(adapter, images, list(trainers), config, stream)
    done = _resume(out / CHECKPOINT, run, trainers)

    per_round = stream.buffer_images * _processes()
    rounds = min(config.steps, math.ceil(len(images) * stream.epochs / per_round))
    order = _order(images, stream.epochs, config.seed)
    saved_at = time.monotonic()
    for number in observer.track(range(done, rounds), "Training", rounds - done):
        share = order[number * len(order) // rounds : (number + 1) * len(order) // rounds][:per_round]
        seed = config.seed + number * _processes() + rank()
        buffers = _fill(
            adapter, share[rank() :: _processes()] or share, list(trainers), stream, seed, observer
        )
        steps = (number + 1) * config.steps // rounds - number * config.steps // rounds
        for layer, trainer in trainers.items():
            for batch in shuffled_batches(buffers.pop(layer), stream.batch_tokens, steps, seed):
                trainer.step(batch)
        # The last checkpoint also marks the folder as unfinished until every SAE is in it.
        if rank() == 0 and (number + 1 == rounds or time.monotonic() - saved_at >= stream.checkpoint_seconds):
            _checkpoint(out / CHECKPOINT, run, number + 1, trainers)
            saved_at = time.monotonic()

    stats = {layer: trainer.stats() for layer, trainer in trainers.items()}
    if broken := [layer for layer, one in stats.items() if not math.isfinite(one.explained_variance)]:
        raise UsageError(f"the activations of {broken[0]} are constant or not finite")
    if rank() == 0:
        save_saes({layer: trainer.result() for layer, trainer in trainers.items()}, out)
        report = run | {"results": {layer: one._asdict() for layer, one in stats.items()}}
        write_atomic(out / REPORT, (json.dumps(report, indent=2) + "\n").encode())
        (out / CHECKPOINT).unlink()
    return stats


def _order(images: Sequence[Path], epochs: int, seed: int) -> list[Path]:
    shuffler = random.Random(seed)
    return [path for _ in range(epochs) for path in shuffler.sample(images, len(images))]


def _fill(
    adapter: Adapter, images: Sequence[Path], layers: list[str], stream: Stream, seed: int, observer: Observer
) -> dict[str, Tensor]:
    """Each layer's buffer [tokens, width]. No image gives more than its even share."""
    quota, size = (
        max(1, stream.buffer_tokens // len(images)),
        1 if adapter.device.type == "cpu" else _GPU_BATCH,
    )
    generator = torch.Generator().manual_seed(seed)
    kept: dict[str, list[Tensor]] = {layer: [] for layer in layers}
    for start in range(0, len(images), size):
        pictures = list(observer.pictures(images[start : start + size]))
        for found in adapter.activations(pictures, layers) if pictures else ():
            for layer, views in found.items():
                tokens = views.flatten(0, 1)
                kept[layer].append(tokens[torch.randperm(len(tokens), generator=generator)[:quota]])
    if not kept[layers[0]]:
        raise UsageError(f"none of {len(images)} images in a row can be read")
    return {layer: torch.cat(kept.pop(layer)) for layer in layers}


def _describe(
    adapter: Adapter, images: Sequence[Path], layers: list[str], config: SaeConfig, stream: Stream
) -> dict[str, Any]:
    """All that decides the result."""
    names = hashlib.sha256(b"\0".join(os.fsencode(path.name) for path in images)).hexdigest()[:16]
    return {
        "model": adapter.name,
        "revision": adapter.revision,
        "preprocessing": adapter.preprocessing,
        "layers": layers,
        "images": {"count": len(images), "names": names},
        "processes": _processes(),
        **config.model_dump(),
        **stream.model_dump(exclude={"checkpoint_seconds"}),
    }


def _checkpoint(file: Path, run: dict[str, Any], rounds: int, trainers: dict[str, SaeTrainer]) -> None:
    tensors = {
        f"{layer}/{key}": value for layer in trainers for key, value in trainers[layer].state_dict().items()
    }
    with atomic_file(file) as staged:
        safetensors.torch.save_file(tensors, staged, {"run": json.dumps(run), "rounds": str(rounds)})


def _resume(file: Path, run: dict[str, Any], trainers: dict[str, SaeTrainer]) -> int:
    """Restores the trainers, and returns the number of rounds already done."""
    if not file.exists():
        return 0
    try:
        with safe_open(file, "pt") as saved:
            notes, keys = saved.metadata(), saved.keys()
            before = json.loads(notes["run"])
            if changed := [key for key, value in run.items() if before.get(key) != value]:
                raise UsageError(
                    f"{file} was made with {changed[0]}={before.get(changed[0])}, not {run[changed[0]]}; "
                    "repeat that run's settings, or remove the file to start again"
                )
            for layer, trainer in trainers.items():
                own = (key for key in keys if key.startswith(f"{layer}/"))
                trainer.load_state_dict({key.removeprefix(f"{layer}/"): saved.get_tensor(key) for key in own})
            return int(notes["rounds"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise DetectorError(f"{file} is corrupt; remove it to start again ({error})") from error
