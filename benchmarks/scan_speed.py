"""What a scan costs, warm and cold, beside the model that it protects.

python -m benchmarks.scan_speed PHOTO          PHOTO has 12 megapixels or more
python -m benchmarks.scan_speed --tensors      pictures of 224 px that are already on the device
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.scenes import big_photos, saved
from pixelwall import Firewall, load_image
from pixelwall.models.runtime import fast_dtype, pick_device

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples" / "clean"


def median_ms(call: Callable[[], object], repeats: int) -> float:
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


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


def files(firewall: Firewall, photo: Path) -> None:
    large = big_photos([photo])[0]
    small = (EXAMPLES / "cat.png").read_bytes()
    model = median_ms(first_token(pick_device()), 5)
    print(f"SmolVLM-256M, first token      {model:8.1f} ms")
    inputs = {"224 px PNG": (small, 60)}
    for width, repeats in ((640, 10), (1920, 5), (4000, 5)):
        inputs[f"{width} x {width * 3 // 4} JPEG"] = (
            saved(large.resize((width, width * 3 // 4)), "JPEG", 90),
            repeats,
        )
    for name, (data, repeats) in inputs.items():
        took = median_ms(partial(firewall.scan, data), repeats)
        print(f"scan, {name:24} {took:8.1f} ms, {took / model:.1%} of the first token")
    each = median_ms(lambda: list(firewall.scan_many([small] * 64)), 3) / 64
    print(f"scan_many, 224 px PNG          {each:8.1f} ms each")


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
    parser.add_argument("photo", type=Path, nargs="?")
    parser.add_argument("--tensors", action="store_true")
    args = parser.parse_args()
    firewall = Firewall.load()
    if args.tensors:
        tensors(firewall)
    if args.photo:
        files(firewall, args.photo)
        cold()


if __name__ == "__main__":
    main()
