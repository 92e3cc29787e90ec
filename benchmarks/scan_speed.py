"""What a scan costs, warm and cold, beside the model that it protects.

python -m benchmarks.scan_speed DATA PHOTO     PHOTO has 12 megapixels or more
python -m benchmarks.scan_speed --tensors      pictures of 224 px that are already on the device
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.clock import race, wall
from benchmarks.scenes import big_photos, rows_of, saved
from pixelwall import Firewall, Verdict, load_image
from pixelwall.models.runtime import fast_dtype, pick_device

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples" / "clean"


def median_ms(call: Callable[[], object], repeats: int) -> float:
    return race({"call": call}, pick_device(), repeats, clock=wall)["call"]


def first_token(device: torch.device) -> Callable[[], object]:
    """One view, in the device's fastest precision, with preprocessing left out."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(VLM, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(VLM, dtype=fast_dtype(device)).to(device)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this image."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[load_image(EXAMPLES / "cat.png")], return_tensors="pt")
    inputs = inputs.to(device, model.dtype)
    return lambda: model.generate(**inputs, max_new_tokens=1, do_sample=False).tolist()


def files(firewall: Firewall, data: Path, photo: Path) -> None:
    """Means over many pictures, since what a scan costs depends on how plainly clean the picture is."""
    device = pick_device()
    firewalls = {"plain": Firewall.load(dtype=fast_dtype(device)), "default": firewall}
    firewalls["keyed"] = firewall.keyed("a secret for the benchmark")
    rows = [row for row in rows_of(data, "test") if row.label != "patch"]

    def of(folder: str, count: int) -> list[bytes]:
        return [row.path.read_bytes() for row in rows if row.path.parent.name == folder][:count]

    large = big_photos([photo])[0]
    inputs = {
        "224 px, clean": of("clean", 100),
        "224 px, attacked": of("foa", 30),
        "COCO photos": of("coco", 30),
        "screenshots": of("screenshots", 10),
        "2.8 MP photos": of("large", 7),
        "a 12 MP photo": [saved(large, "JPEG", 90)],
    }
    print(f"SmolVLM-256M, first token: {median_ms(first_token(device), 5):.0f} ms")
    for name, images in inputs.items():
        jobs = {kind: partial(_one_by_one, each, images) for kind, each in firewalls.items()}
        jobs["scan_many"] = partial(_together, firewall, images)
        took = race(jobs, device, 1 if len(images) > 1 else 3)
        times = ", ".join(f"{kind} {total / len(images):.1f}" for kind, total in took.items())
        print(f"{name} ({len(images)}), ms each: {times}; {took['plain'] / took['default']:.1f}x plain")


def _one_by_one(firewall: Firewall, images: list[bytes]) -> list[Verdict]:
    return [firewall.scan(image) for image in images]


def _together(firewall: Firewall, images: list[bytes]) -> list[Verdict]:
    return list(firewall.scan_many(images))


def cold() -> None:
    commands = {
        "import torch": ["-c", "import torch"],
        "pixelwall --help": ["-m", "pixelwall", "--help"],
        "pixelwall scan, one file": ["-m", "pixelwall", "scan", str(EXAMPLES / "cat.png")],
    }
    for name, command in commands.items():
        run = partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        print(f"cold: {name:24} {median_ms(run, 3):8.0f} ms")


def tensors(firewall: Firewall) -> None:
    from torchvision.transforms.functional import to_tensor

    device = pick_device()
    examples = torch.stack([to_tensor(load_image(path)) for path in sorted(EXAMPLES.iterdir())]).to(device)
    batch = examples.repeat(1024 if device.type == "cuda" else 16, 1, 1, 1)
    took = median_ms(lambda: list(firewall.scan_many(batch)), 5)
    print(f"scan_many, {len(batch)} tensors: {1000 * len(batch) / took:,.0f} a second")
    print(f"scan, one tensor: {median_ms(lambda: firewall.scan(examples[1]), 100):.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("photo", type=Path, nargs="?")
    parser.add_argument("--tensors", action="store_true")
    args = parser.parse_args()
    firewall = Firewall.load()
    if args.tensors:
        tensors(firewall)
    if args.photo:
        files(firewall, args.data, args.photo)
        cold()


if __name__ == "__main__":
    main()
