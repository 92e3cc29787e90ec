"""The proxy's added delay beside LiteLLM's, and its throughput beside `scan_many`.

python benchmarks/serving_speed.py DATA delay --litellm-python ENV/bin/python
python benchmarks/serving_speed.py DATA throughput
"""

import argparse
import asyncio
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path

import numpy as np
from serving_rig import CHAT, files, free_port, litellm, mock_upstream, pixelwall, post, post_all, request

from pixelwall import Firewall, load_image


def jpeg_under(file: bytes, size: int) -> tuple[str, bytes]:
    """The photo as the largest JPEG of quality 85 within `size` bytes."""
    picture = load_image(file)
    while True:
        picture.save(buffer := BytesIO(), "JPEG", quality=85)
        if buffer.tell() <= size:
            return f"JPEG {picture.width}x{picture.height}, {buffer.tell() // 1000} kB", buffer.getvalue()
        picture = picture.resize((int(picture.width * 0.97), int(picture.height * 0.97)))


def milliseconds(connection: HTTPConnection, body: bytes) -> float:
    start = time.perf_counter()
    post(connection, CHAT, body)
    return (time.perf_counter() - start) * 1000


def delay(data: Path, ports: dict[str, int], rounds: int) -> None:
    [small], [large] = files(data, "nips17/clean", 1), files(data, "large", 1)
    images = {"text": None, f"lossless 224x224, {len(small) // 1000} kB": small}
    images |= dict(jpeg_under(large, size) for size in (30_000, 100_000))
    print(f"Added ms over a direct request, median (95th percentile), {rounds} interleaved rounds")
    for case, image in images.items():
        body = request(image)
        connections = {name: HTTPConnection("127.0.0.1", port) for name, port in ports.items()}
        times = np.array([[milliseconds(c, body) for c in connections.values()] for _ in range(rounds + 10)])
        added = np.percentile(times[10:], [50, 95], axis=0).T - np.median(times[10:, 0])
        cells = (f"{name} {mid:.2f} ({high:.2f})" for name, (mid, high) in zip(ports, added, strict=True))
        print(f"{case:30}", *list(cells)[1:], sep="   ")


def throughput(data: Path, port: int, rounds: int) -> None:
    firewall = Firewall.load().keyed("the proxy takes the keyed look too")
    print(f"Images a second, median of {rounds} alternating rounds after a warm-up, none cached")
    for folder, count, clients in (("nips17/clean", 96, 32), ("coco", 32, 32), ("large", 8, 8)):
        images, rates = files(data, folder, count), []
        for number in range(rounds + 1):
            # Bytes after the end of a file change its hash and not its pixels.
            bodies = [request(image + bytes(2 * number)) for image in images]
            start = time.perf_counter()
            list(firewall.scan_many(images))
            middle = time.perf_counter()
            asyncio.run(post_all(port, bodies, clients))
            rates.append((len(images) / (middle - start), len(images) / (time.perf_counter() - middle)))
        library, proxy = np.median(rates[1:], axis=0)
        print(f"{folder:13} n={count:<4} scan_many {library:.1f}  proxy {proxy:.1f}  {proxy / library:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("measure", choices=["delay", "throughput"])
    parser.add_argument("--litellm-python", help="a Python that has litellm[proxy]")
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        stack.enter_context(mock_upstream(direct := free_port()))
        stack.enter_context(pixelwall(proxy := free_port(), direct))
        if arguments.measure == "throughput":
            return throughput(arguments.data, proxy, arguments.rounds or 3)
        ports = {"direct": direct, "pixelwall": proxy}
        if arguments.litellm_python:
            ports["litellm"] = free_port()
            stack.enter_context(litellm(arguments.litellm_python, ports["litellm"], direct))
        delay(arguments.data, ports, arguments.rounds or 200)


if __name__ == "__main__":
    main()
