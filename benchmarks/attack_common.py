"""What the attack benchmarks share. Run them from the repository root, as `python -m benchmarks.NAME`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.utils import save_image

from pixelwall.attacks.batch import read_picture, stack_pictures
from pixelwall.images.manifest import read_manifest
from pixelwall.models.runtime import pick_device
from pixelwall.store.folder import write_atomic


def parser(description: str | None, images: int) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("data", type=Path, help="a folder with manifest.csv")
    result.add_argument("--out", type=Path, required=True, help="a JSON file, rewritten after each result")
    result.add_argument("--device", type=pick_device, default=pick_device())
    result.add_argument("--images", type=int, default=images)
    result.add_argument("--use", default="test", help="which rows of the manifest to measure on")
    return result


def clean_paths(data: Path, domain: str, use: str, count: int | None = None) -> list[Path]:
    """The clean pictures of a domain, or `count` of them spread evenly."""
    rows = read_manifest(data / "manifest.csv")
    paths = [row.path for row in rows if (row.domain, row.use, row.label) == (domain, use, "clean")]
    return paths if count is None else paths[:: max(len(paths) // count, 1)][:count]


def load(paths: Sequence[Path], device: torch.device, size: int = 224) -> Tensor:
    return stack_pictures([read_picture(path, size) for path in paths]).to(device)


class Results:
    """Prints each row and saves all so far, so that a run cut short keeps what it measured."""

    def __init__(self, args: argparse.Namespace) -> None:
        on_gpu = args.device.type == "cuda"
        hardware = (
            torch.cuda.get_device_name(args.device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
        )
        self.path, self.rows = args.out, []
        self.header = {"arguments": vars(args), "hardware": hardware, "torch": torch.__version__}

    def add(self, per_image: Any = None, **row: Any) -> None:
        print(json.dumps(row, default=str), flush=True)
        self.rows.append(row | {"per_image": per_image})
        write_atomic(self.path, json.dumps(self.header | {"rows": self.rows}, default=str, indent=1).encode())

    def picture(self, name: str, pixels: Tensor) -> None:
        save_image(pixels.cpu(), self.path.with_name(f"{self.path.stem}-{name}.png"), nrow=4, padding=0)
