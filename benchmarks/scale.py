"""Peak memory and throughput of `pixelwall scan` as a data set grows.

    python benchmarks/scale.py IMAGES [--counts 1000 10000] [--sources folder tar parquet] [--ray]
    python benchmarks/scale.py IMAGES --bookkeeping 200000

The images are repeated to make up each count. `--bookkeeping` runs no model: it measures the walk, the
journal and the export alone, which one process does however many workers scan. With `--ray`,
memory and CPU time are the driver's alone.
"""

import argparse
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from pixelwall import Verdict
from pixelwall.bulk.results_file import scan_to_file
from pixelwall.bulk.scanning import Job, Result
from pixelwall.images.walk import find_images


def build(source: str, images: list[Path], count: int, folder: Path) -> None:
    files = list(islice(cycle(images), count))
    if source == "folder":
        for number, file in enumerate(files):
            (folder / str(number // 1000)).mkdir(exist_ok=True)
            (folder / str(number // 1000) / f"{number}{file.suffix}").symlink_to(file.resolve())
    elif source == "tar":
        with tarfile.open(folder / "shard.tar", "w", dereference=True) as archive:
            for number, file in enumerate(files):
                archive.add(file, f"{number}{file.suffix}")
    else:
        import pyarrow
        from pyarrow import parquet

        with parquet.ParquetWriter(folder / "shard.parquet", pyarrow.schema({"image": "binary"})) as writer:
            for start in range(0, count, 100):
                writer.write_table(
                    pyarrow.table({"image": [f.read_bytes() for f in files[start : start + 100]]})
                )


def scan(folder: Path, count: int, options: list[str]) -> str:
    out, start = folder / "results.jsonl", time.perf_counter()
    command = [sys.executable, "-m", "pixelwall", "scan", str(folder), "--out", str(out), *options]
    process, resident = psutil.Process(subprocess.Popen(command).pid), []
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        resident.append(process.memory_info().rss >> 20)
        time.sleep(0.1)
    seconds, usage = time.perf_counter() - start, ended[2]
    if (rows := len(out.read_text().splitlines())) != count:
        raise SystemExit(f"{rows} results for {count} images")
    tenths = [int(part.max(initial=0)) for part in np.array_split(resident, 10)]
    return (
        f"{count / seconds:.0f} a second and {count / (usage.ru_utime + usage.ru_stime):.0f} a CPU second, "
        f"with start-up; peak {usage.ru_maxrss >> 10} MB, and in each tenth of the run {tenths}"
    )


def bookkeeping(folder: Path, count: int) -> None:
    def scanner(jobs: Iterator[Job]) -> Iterator[Result]:
        return (
            Result(job.found.path, verdict=Verdict(verdict="clean", score=0, threshold=1)) for job in jobs
        )

    start = time.perf_counter()
    scan_to_file([folder], folder / "results.jsonl", scanner, fingerprint="")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{count:,} files: {count / (time.perf_counter() - start):,.0f} a second, peak {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--sources", nargs="+", choices=["folder", "tar", "parquet"], default=["folder"])
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--bookkeeping", type=int, metavar="COUNT")
    arguments = parser.parse_args()
    images = list(find_images(arguments.images))
    for source in arguments.sources:
        for count in [arguments.bookkeeping] if arguments.bookkeeping else arguments.counts:
            with tempfile.TemporaryDirectory() as name:
                build(source, images, count, folder := Path(name))
                if arguments.bookkeeping:
                    bookkeeping(folder, count)
                else:
                    print(
                        f"{source}, {count:,} images: {scan(folder, count, ['--ray'] * arguments.ray)}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
