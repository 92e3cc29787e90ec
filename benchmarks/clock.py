"""The benchmarks' clock."""

import time

import torch


def now(device: torch.device) -> float:
    """Seconds, once the device is idle. On one CPU thread it is CPU time, which other load moves less."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    single = device.type == "cpu" and torch.get_num_threads() == 1
    return time.process_time() if single else time.perf_counter()
