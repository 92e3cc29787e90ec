"""The benchmarks' clock."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Jobs = Mapping[str, Callable[[], object]]


def wall(device: torch.device) -> float:
    """Seconds by the clock, once the device is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def now(device: torch.device) -> float:
    """As `wall`, but on one CPU thread it is CPU time, which other load moves less."""
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else wall(device)


def race(
    jobs: Jobs,
    device: torch.device,
    repeats: int,
    *,
    warm_up: bool = True,
    clock: Callable[[torch.device], float] = now,
) -> dict[str, float]:
    """Median milliseconds, taking turns so that a busy moment hits every job alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warm_up + repeats):
        for name, job in jobs.items():
            start = clock(device)
            job()
            times[name].append(1000 * (clock(device) - start))
    return {name: statistics.median(values[-repeats:]) for name, values in times.items()}
