"""One image, many images and data sets."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import torch

from benchmarks import scale
from benchmarks.scan_speed import first_token
from benchmarks.serving_rig import post
from benchmarks.suite.bench import Bench, Row
from pixelwall import Firewall
from pixelwall.bulk.scanning import scan_paths

PLAIN = "the same nets in float32"


def scan(bench: Bench) -> Iterator[Row]:
    plain = Firewall.load(dtype=torch.float32)
    model = bench.times({"": first_token(bench.device)})[""]

    def over_http(file: bytes) -> None:
        with closing(HTTPConnection("127.0.0.1", bench.server[1])) as connection:
            post(connection, "/scan", bench.unseen(file), {})

    for (name, file), repeats in zip(bench.clean.items(), (15, 5, 1), strict=True):
        jobs = {"Python": bench.firewall.scan, PLAIN: plain.scan, "HTTP": over_http}
        times = bench.times({who: partial(job, file) for who, job in jobs.items()}, repeats)
        yield Row("Python", name, times["Python"], PLAIN, times[PLAIN])
        yield Row("Python", name, times["Python"], "SmolVLM-256M's first token", model)
        yield Row("HTTP", name, times["HTTP"], "`scan` in Python", times["Python"])
        yield bench.command(name, "scan", bench.file("image", file), flags=True)


def scan_many(bench: Bench) -> Iterator[Row]:
    firewall, plain = bench.firewall, Firewall.load(dtype=torch.float32)
    for (name, file), count in zip(list(bench.clean.items())[:2], (32, 8), strict=True):
        files = [file] * count
        jobs = {
            "ours": lambda files=files: list(firewall.scan_many(files)),
            "`scan` on each": lambda files=files: list(map(firewall.scan, files)),
            f"{PLAIN}, on each": lambda files=files: list(map(plain.scan, files)),
        }
        times = bench.times(jobs)
        ours = times.pop("ours")
        yield from (Row("Python", f"{count} of {name}", ours, *peer) for peer in times.items())


def bulk(bench: Bench) -> Iterator[Row]:
    """The same files in each kind of source. The commands' times include their start."""
    images, count = bench.paths("nips17/clean", "train", 100), 200 if bench.quick else 2000
    files = [path.read_bytes() for path in images] * (count // len(images))
    beside = "`scan_many` on their bytes"
    list(bench.firewall.scan_many(files[:16]))
    bare = bench.times({"": lambda: list(bench.firewall.scan_many(files))}, warm_up=False)[""]
    for source in ("folder", "tar", "parquet"):
        scale.build(source, images, count, folder := bench.new_folder())
        name = f"{count:,} of 224 px WebP, {source}"
        if source == "folder":
            jobs = {"": lambda folder=folder: list(scan_paths([folder], bench.firewall))}
            yield Row("Python", name, bench.times(jobs, warm_up=False)[""], beside, bare)
        row = bench.command(name, "scan", folder, out="results.jsonl", flags=True)
        yield row._replace(beside=beside, its_ms=bare)
