"""Runs studies of configs/eigenshield.toml on a CPU: few images, and SmolVLM-256M on a view of 256 px.

The weights are the published ones. With a quarter of the tokens an attack costs about a third.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor

from pixelwall.attacks.methods import DEFAULT_VLM
from pixelwall.evaluation.config import Config, load_config
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.run import REPORT, evaluate

CONFIG = Path(__file__).parents[1] / "configs" / "eigenshield.toml"
STUDIES = ("five-attacks", "per-prompt", "gamma", "spectrum")
_SIDE = 256


def save_small_view(folder: Path) -> None:
    processor = AutoProcessor.from_pretrained(DEFAULT_VLM)
    view = processor.image_processor
    processor.image_seq_len //= (view.max_image_size["longest_edge"] // _SIDE) ** 2
    view.max_image_size, view.do_resize, view.do_image_splitting = {"longest_edge": _SIDE}, False, False
    AutoModelForImageTextToText.from_pretrained(DEFAULT_VLM, dtype="auto").save_pretrained(folder)
    processor.save_pretrained(folder)


def small_config(model: Path, images: int) -> Config:
    table = load_config(CONFIG).table
    changes = [
        f"{section}.{name}.model = '{model}'"
        for section in ("defences", "studies")
        for name, settings in table[section].items()
        if settings.get("model") == DEFAULT_VLM
    ]
    return load_config(CONFIG, [*changes, f"data.photos.test = {images}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with manifest.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--images", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=STUDIES, metavar="STUDY")
    options = parser.parse_args()
    if not (model := options.out / "model").exists():
        save_small_view(model)
    lab = Lab(small_config(model, options.images), options.out / "cache", root=options.data)
    for name, _ in evaluate(lab, options.out, options.only):
        print(f"{name}: written to {options.out / REPORT}", flush=True)
