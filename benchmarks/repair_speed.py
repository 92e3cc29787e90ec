"""The cost of each repair beside a scan of the same picture, in processor time on one thread."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from pixelwall import Firewall, load_image
from pixelwall.firewall.repairer import Repairer
from pixelwall.repair.methods import load_repair
from pixelwall.repair.regions import repaired


def milliseconds(work: Callable[[Image.Image], object], pictures: list[Image.Image]) -> float:
    """The median, after one run to compile the kernels."""
    work(pictures[0])
    times = []
    for picture in pictures:
        start = time.process_time()
        work(picture)
        times.append(1000 * (time.process_time() - start))
    return statistics.median(times)


def inset(background: Image.Image, picture: Image.Image) -> Image.Image:
    result = background.copy()
    result.paste(picture, (background.width // 3, background.height // 3))
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with nips17/foa and large")
    data = parser.parse_args().data
    torch.set_num_threads(1)
    device = torch.device("cpu")
    firewall = Firewall.load(device=device)
    attacked = [load_image(data / "nips17" / "foa" / f"{index}.webp") for index in range(20)]
    large = load_image(min((data / "large").iterdir()))
    cases = {
        "224 px": attacked,
        "512 px": [picture.resize((512, 512)) for picture in attacked[:5]],
        f"224 px inside {large.width} x {large.height}": [inset(large, picture) for picture in attacked[:3]],
    }
    repairer = Repairer(firewall, device=device)
    for case, pictures in cases.items():
        scan = milliseconds(firewall.scan, pictures)
        print(f"{case}: scan {scan:.0f} ms")
        works: dict[str, Callable[[Image.Image], object]] = {
            f"{name}, whole picture": partial(repaired, repair=load_repair(name), device=device)
            for name in ("dithered", "bent", "purifier", "blur", "jpeg", "eigenshield")
        }
        verdicts = {id(picture): firewall.scan(picture) for picture in pictures}
        works["heat map, default repair and rescan"] = lambda one, known=verdicts: repairer.mend(
            one, known[id(one)]
        )
        for name, work in works.items():
            cost = milliseconds(work, pictures)
            print(f"  {name}: {cost:.0f} ms, {cost / scan:.1f} scans")
