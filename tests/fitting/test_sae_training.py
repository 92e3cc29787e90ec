import json
import subprocess
import sys

import pytest
import torch

from pixelwall.core.errors import DetectorError, UsageError
from pixelwall.fitting.observer import Observer
from pixelwall.fitting.sae_training import CHECKPOINT, REPORT, Stream, train_saes
from pixelwall.sae.files import load_saes
from pixelwall.sae.trainer import SaeConfig
from tests.models.tiny import smooth, tiny

LAYERS = ["vision.0.mlp", "projector", "language.1"]
CONFIG = SaeConfig(latents=64, k=4, steps=40, dead_after=512)
STREAM = Stream(batch_tokens=64, buffer_tokens=128, buffer_images=4, checkpoint_seconds=0)

# Each process trains on its half of every batch. That must equal one process with the whole batch.
DATA_PARALLEL = """
import sys, torch
from pixelwall.fitting.sae_training import process_group, rank
from pixelwall.sae.trainer import SaeConfig, SaeTrainer
from pixelwall.cli.app import build_app
import torch.distributed as distributed

def train(part, **settings):
    trainer = SaeTrainer(8, SaeConfig(latents=64, k=4, **settings))
    trainer._dtype = torch.float32
    for batch in torch.randn(settings["steps"], 64, 8, generator=torch.Generator().manual_seed(0)):
        trainer.step(batch[part])
    return trainer.result().W_dec

whole = train(slice(None), steps=3)
with process_group("cpu"):
    torch.testing.assert_close(train(slice(rank(), None, 2), steps=3), whole, atol=1e-4, rtol=0)
    revived = train(slice(rank(), None, 2), steps=20, dead_after=64)
    both = [torch.empty_like(revived) for _ in range(2)]
    distributed.all_gather(both, revived)
    assert torch.equal(*both)
    build_app()(sys.argv[1:], standalone_mode=False)
"""


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for seed in range(16):
        smooth(seed, (40, 24 + seed)).save(tmp_path / f"images/{seed}.png")
    return sorted((tmp_path / "images").iterdir())


def dying_after(rounds):
    def track(items, what, total):
        yield from list(items)[:rounds]
        raise KeyboardInterrupt

    return Observer(track=track)


def test_one_pass_trains_every_layer_and_a_stopped_run_ends_the_same(images, tmp_path):
    adapter, passes = tiny("qwen2-vl"), []
    with adapter.module("vision.0").register_forward_hook(lambda *_: passes.append(1)):
        stats = train_saes(adapter, images, LAYERS, tmp_path / "whole", CONFIG, STREAM)
        assert len(passes) == 1 + len(images)
        with pytest.raises(KeyboardInterrupt):
            train_saes(adapter, images, LAYERS, tmp_path / "parts", CONFIG, STREAM, dying_after(3))
        with pytest.raises(UsageError, match="k=4, not 5"):
            train_saes(
                adapter, images, LAYERS, tmp_path / "parts", CONFIG.model_copy(update={"k": 5}), STREAM
            )
        passes.clear()
        assert train_saes(adapter, images, LAYERS, tmp_path / "parts", CONFIG, STREAM) == stats
        assert len(passes) == 1 + len(images) // 4
    whole, parts = load_saes(tmp_path / "whole"), load_saes(tmp_path / "parts")
    assert all(torch.equal(whole[layer].W_dec, parts[layer].W_dec) for layer in LAYERS)
    assert min(one.explained_variance for one in stats.values()) > 0.5
    assert not (tmp_path / "parts" / CHECKPOINT).exists()
    with pytest.raises(UsageError, match="already holds finished SAEs"):
        train_saes(adapter, images, LAYERS, tmp_path / "whole", CONFIG, STREAM)


def test_a_corrupt_checkpoint_is_named(images, tmp_path):
    (tmp_path / CHECKPOINT).write_bytes(b"not a checkpoint")
    with pytest.raises(DetectorError, match="corrupt"):
        train_saes(tiny("vit"), images, ["vision.0"], tmp_path, CONFIG, STREAM)


def test_two_processes_under_torchrun(images, tmp_path):
    (tmp_path / "run.py").write_text(DATA_PARALLEL)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [
        "train-sae",
        images[0].parent,
        "--model",
        tiny("vit").name,
        "--out",
        tmp_path / "saes",
        "--device",
        "cpu",
    ]
    sizes = ["--latents", "64", "--k", "4", "--steps", "30", "--buffer-images", "3", "--batch-tokens", "64"]
    done = subprocess.run(
        [*launch, tmp_path / "run.py", *command, *sizes], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved to") == 1
    report = json.loads((tmp_path / "saes" / REPORT).read_text())
    assert report["processes"] == 2
    assert (
        set(load_saes(tmp_path / "saes"))
        == set(report["results"])
        == {"vision.0.mlp", "vision.1.mlp", "vision.2.mlp"}
    )
    assert report["results"]["vision.0.mlp"]["explained_variance"] > 0.5
