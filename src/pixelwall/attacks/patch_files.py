"""Training the DETR patch on files, with a checkpoint, and measuring it on pictures that it has not seen."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from pixelwall.attacks.batch import stack_pictures
from pixelwall.attacks.patch import DetrPatch, baseline_patches, paste, random_placements
from pixelwall.attacks.patch_metrics import compare_patches, summarise
from pixelwall.core.errors import ImageError, UsageError
from pixelwall.images.load import load_image
from pixelwall.images.outputs import OutputFolder
from pixelwall.images.walk import find_images
from pixelwall.models.detr import load_detr
from pixelwall.stats.splits import split_by_picture
from pixelwall.store.folder import atomic_file, write_atomic

PATCH_FILE, REPORT_FILE = "patch.png", "patch.json"
HELD_OUT = 0.25


class PatchRun:
    """Iterate to train, one round at a time, then call `finish`. `patch.png` is also the checkpoint."""

    def __init__(
        self,
        settings: DetrPatch,
        model: str,
        paths: Sequence[Path],
        out: Path,
        *,
        batch_size: int = 4,
        seed: int = 0,
        device: str | None = None,
        overwrite: bool = False,
    ) -> None:
        sources, place = list(find_images(paths)), out.resolve()
        inside_inputs = any(place.is_relative_to(path.resolve()) for path in paths)
        if inside_inputs or any(path.resolve().parent == place for path in sources):
            raise UsageError("the patch needs an output folder apart from its training images")
        self.settings, self.out, self.batch_size, self.seed = settings, out, batch_size, seed
        # Keyed by content, so that a copy of a training picture is never held out.
        self.pictures = {hashlib.sha256(self._read(path).tobytes()).hexdigest(): path for path in sources}
        if len(self.pictures) < 2:
            raise UsageError("the patch needs at least two pictures: one to train on and one to measure on")
        digests = list(self.pictures)
        trained, held = split_by_picture(digests, (1 - HELD_OUT, HELD_OUT), picture=str, seed=seed)
        held = held or [trained.pop()]
        self.trained, self.held = ([self.pictures[digest] for digest in part] for part in (trained, held))
        self.record = {
            "model": model,
            "seed": seed,
            "batch_size": batch_size,
            **settings.model_dump(mode="json"),
        }
        self.fingerprint = hashlib.sha256(json.dumps([self.record, digests]).encode()).hexdigest()
        self.done, self.patch = 0, baseline_patches(settings.side)["checkerboard"]
        if (out / PATCH_FILE).exists() and not overwrite:
            with Image.open(out / PATCH_FILE) as saved:
                if saved.info.get("run") != self.fingerprint:
                    raise UsageError(f"{out} holds another patch; choose another folder or pass --overwrite")
                self.done, self.patch = int(saved.info["rounds"]), stack_pictures([saved])
        elif (out / REPORT_FILE).exists() and not overwrite:
            raise UsageError(f"{out} holds another {REPORT_FILE}; choose another folder or pass --overwrite")
        self.detr = load_detr(model, device=device)

    def __len__(self) -> int:
        return self.settings.rounds - self.done

    def __iter__(self) -> Iterator[int]:
        for patch in self.settings.train(
            self.detr,
            lambda indices: self._pixels([self.trained[index] for index in indices]),
            len(self.trained),
            batch_size=self.batch_size,
            seed=self.seed,
            resume=(self.done, self.patch),
        ):
            self.done, self.patch, notes = self.done + 1, patch.cpu(), PngInfo()
            notes.add_text("run", self.fingerprint)
            notes.add_text("rounds", str(self.done))
            with atomic_file(self.out / PATCH_FILE) as staged:
                _picture(self.patch).save(staged, "PNG", pnginfo=notes)
            yield self.done

    def finish(self) -> dict[str, Any]:
        """Write each image with the patch on it, and `patch.json`, whose content is returned."""
        patches = baseline_patches(self.settings.side, self.seed) | {"learned": self.patch}
        starts = range(0, len(self.held), self.batch_size)
        batches = (self._pixels(self.held[start : start + self.batch_size]) for start in starts)
        effects = compare_patches(self.detr, patches, batches, seed=self.seed)
        outputs = OutputFolder(self.out, self.pictures.values(), "patched")
        generator = torch.Generator().manual_seed(self.seed)
        images: list[dict[str, Any]] = []
        for path in self.held + self.trained:
            pixels = self._pixels([path])
            patched = paste(self.patch, pixels, random_placements(pixels, self.settings.side, generator))
            output = outputs.save(path, _picture(patched))
            images.append(
                {"source": str(path), "output": output.name, "held_out": len(images) < len(self.held)}
            )
        report = {
            "settings": self.record,
            "held_out": len(self.held),
            "metrics": {name: summarise(each) for name, each in effects.items()},
            "images": images,
        }
        write_atomic(self.out / REPORT_FILE, json.dumps(report, indent=2).encode())
        return report

    def _read(self, path: Path) -> Image.Image:
        try:
            return load_image(path).resize(self.settings.image_size)
        except ImageError as error:
            raise UsageError(f"{path}: {error}") from error

    def _pixels(self, paths: Sequence[Path]) -> Tensor:
        return stack_pictures([self._read(path) for path in paths])


def _picture(pixels: Tensor) -> Image.Image:
    return to_pil_image((pixels[0] * 255).round().to(torch.uint8))
