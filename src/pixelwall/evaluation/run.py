"""Runs a config's studies, and writes the results after each."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from pixelwall.core.errors import PixelwallError, UsageError
from pixelwall.evaluation.config import Config, check_names
from pixelwall.evaluation.findings import Findings
from pixelwall.evaluation.lab import Lab
from pixelwall.evaluation.report import render
from pixelwall.store.folder import write_atomic

RESULTS, IMAGES, REPORT = "results.json", "images.jsonl", "report.html"
FORMAT = "pixelwall-evaluation-1"


def evaluate(
    lab: Lab, out: str | os.PathLike[str], only: Sequence[str] = ()
) -> Iterator[tuple[str, Findings]]:
    """Yields each study's findings, once `out` holds them and those before them."""
    config, out = lab.config, Path(out)
    check_names(only, config.studies, "--only")
    _check_is_ours(out)
    studies = {name: study for name, study in config.studies.items() if not only or name in only}
    for name, study in studies.items():
        try:
            study.check(lab)
        except PixelwallError as error:
            raise UsageError(f"studies.{name}: {error}") from error
    done: dict[str, Findings] = {}
    lines: list[str] = []
    for name, study in studies.items():
        done[name] = study.run(lab)
        lines += (json.dumps({"study": name} | record) + "\n" for record in done[name].records)
        summary = _summary(config, lab.device, done, [each for each in studies if each not in done])
        write_atomic(out / RESULTS, json.dumps(summary, indent=1, default=str).encode() + b"\n")
        write_atomic(out / IMAGES, "".join(lines).encode())
        write_atomic(out / REPORT, render(config, summary, done).encode(errors="backslashreplace"))
        yield name, done[name]


def _check_is_ours(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out must be a folder, and {out} is a file")
    ours = (out / RESULTS).is_file() and FORMAT.encode() in (out / RESULTS).read_bytes()[:100]
    if not ours and (taken := [name for name in (RESULTS, IMAGES, REPORT) if (out / name).exists()]):
        raise UsageError(f"{out / taken[0]} was not written by an evaluation; choose another folder")


def _summary(
    config: Config, device: torch.device, done: dict[str, Findings], pending: list[str]
) -> dict[str, Any]:
    threads = torch.get_num_threads()
    processor = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return {
        "format": FORMAT,
        "title": config.title,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "libraries": {name: version(name) for name in ("torch", "transformers")},
        "unfinished": pending,
        "studies": {
            name: {"tables": [table.as_dict() for table in each.tables], "warnings": each.warnings}
            for name, each in done.items()
        },
        "config": config.table,
    }
