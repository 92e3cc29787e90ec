"""Mixed traffic through the proxy, with the upstream killed midway and then restarted.

python benchmarks/serving_soak.py DATA [--clients 64] [--seconds 300]

Exits 1 if any request gets an improper answer, or memory grows by over 5% in the second half.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from serving_rig import CHAT, HEADERS, files, free_port, mock_upstream, pixelwall, request

from pixelwall import Firewall

MIX = {"text": 30, "stream": 20, "hang up": 5, "cached": 20, "new": 15, "attacked": 5, "corrupt": 5}
REFUSALS = {"attacked": "content_policy_violation", "corrupt": "invalid_image"}


class Soak:
    def __init__(self, data: Path, seconds: float) -> None:
        firewall = Firewall.load()

        def clear_cases(folder: str, count: int, *, allowed: bool) -> list[bytes]:
            images = files(data, folder, count)
            return [
                i for i, v in zip(images, firewall.scan_many(images), strict=True) if v.allowed == allowed
            ]

        self.clean = clear_cases("nips17/clean", 16, allowed=True) + clear_cases("coco", 8, allowed=True)
        self.attacked = clear_cases("nips17/foa", 16, allowed=False)
        self.seconds, self.outage = seconds, (np.inf, np.inf)
        self.answers: Counter[tuple[str, str, bool]] = Counter()

    def body(self, kind: str, rng: random.Random) -> bytes:
        image, salt = rng.choice(self.attacked if kind == "attacked" else self.clean), rng.randbytes(8)
        images = {"cached": image, "new": image + salt, "attacked": image + salt, "corrupt": image[:2000]}
        return request(images.get(kind), stream=kind in ("stream", "hang up"))

    async def client(self, session: aiohttp.ClientSession, seed: int, end: float) -> None:
        rng = random.Random(seed)
        while (start := time.monotonic()) < end:
            [kind] = rng.choices(list(MIX), list(MIX.values()))
            try:
                answer = await self.answer(session, kind, rng)
            except (aiohttp.ClientError, TimeoutError, ValueError, KeyError) as error:
                answer = type(error).__name__
            in_outage = time.monotonic() >= self.outage[0] and start <= self.outage[1]
            failed_upstream = in_outage and answer == "upstream_failed" and kind not in REFUSALS
            self.answers[kind, answer, failed_upstream or answer == REFUSALS.get(kind, "answered")] += 1
            await asyncio.sleep(0.05)

    async def answer(self, session: aiohttp.ClientSession, kind: str, rng: random.Random) -> str:
        async with session.post(CHAT, data=self.body(kind, rng), headers=HEADERS) as response:
            if kind == "hang up" and response.ok:
                response.close()
                return "answered"
            last = (await response.text()).strip().rpartition("data: ")[2]
            if last == "[DONE]" or (response.ok and "choices" in json.loads(last) and kind != "stream"):
                return "answered"
            return json.loads(last)["error"]["code"]

    async def run(self, clients: int) -> list[float]:
        """The proxy's resident megabytes, each second."""
        with ExitStack() as stack:
            upstream = stack.enter_context(mock_upstream(upstream_port := free_port()))
            # A small cache fills early, so that later growth is a leak.
            server = pixelwall(port := free_port(), upstream_port, "--cache-mb", "32")
            proxy = psutil.Process(stack.enter_context(server).pid)
            end, memory = time.monotonic() + self.seconds, []

            async def watch() -> None:
                while time.monotonic() < end:
                    memory.append(proxy.memory_info().rss / 1e6)
                    await asyncio.sleep(1)

            async def outage() -> None:
                await asyncio.sleep(self.seconds / 2)
                self.outage = (time.monotonic(), np.inf)
                upstream.kill()
                await asyncio.sleep(self.seconds / 20)
                await asyncio.to_thread(stack.enter_context, mock_upstream(upstream_port))
                self.outage = (self.outage[0], time.monotonic())

            connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=60)
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}", connector=connector, timeout=timeout
            ) as s:
                await asyncio.gather(
                    watch(), outage(), *(self.client(s, seed, end) for seed in range(clients))
                )
        return memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    soak = Soak(arguments.data, arguments.seconds)
    tenths = [np.median(part) for part in np.array_split(asyncio.run(soak.run(arguments.clients)), 10)]
    for (kind, answer, proper), count in sorted(soak.answers.items()):
        print(f"{kind:9} {answer:26} {count:7,}", "" if proper else "IMPROPER")
    improper = sum(count for (_, _, proper), count in soak.answers.items() if not proper)
    print(f"{soak.answers.total():,} requests, {improper} improper")
    print("Median resident MB in each tenth of the run:", *(f"{size:.0f}" for size in tenths))
    raise SystemExit(bool(improper) or bool(tenths[-1] > 1.05 * tenths[4]))


if __name__ == "__main__":
    main()
