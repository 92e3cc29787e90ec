"""`pixelwall scan`."""

import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from pixelwall.cli.terminal import note, printable, progress_bar
from pixelwall.core.errors import ImageError, UsageError
from pixelwall.core.verdict import Verdict

if TYPE_CHECKING:
    from pixelwall.bulk.results_file import Scanner
    from pixelwall.bulk.scanning import Job, Result
    from pixelwall.firewall.standalone import Firewall

_COLOURS = {"clean": "green", "adversarial": "red", "error": "yellow"}
_ROW = "{} {:>8} {:>9}  {}"


def command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH", help="Images, folders, tar shards, Parquet or Arrow files."),
    ],
    detector: Annotated[
        Path | None, typer.Option(help="A detector folder, instead of the shipped one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    explain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a heat map of each image.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write to a .jsonl or .parquet file; resumes if killed."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU, if any.")
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Scan on a local Ray.")] = False,
    ray_address: Annotated[str | None, typer.Option(help="Scan on the Ray cluster at this address.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="On Ray; by default one a GPU, or a core.")
    ] = None,
) -> None:
    """Scan images. Exits with 1 if any is adversarial, else 2 if any failed or none was found, else 0."""
    from pixelwall.bulk.results_file import check_destination, scan_to_file
    from pixelwall.bulk.scanning import Job, scan_jobs
    from pixelwall.images.walk import walk

    ray = ray or ray_address is not None
    if explain and (out or ray):
        raise UsageError("--explain cannot be used with --out or Ray; explain the flagged images afterwards")
    if workers and not ray:
        raise UsageError("--workers needs --ray or --ray-address")
    if out:
        check_destination(out)

    from pixelwall.detectors.detector import Detector
    from pixelwall.firewall.standalone import Firewall

    loaded = Detector.load(detector)
    heat_maps: dict[str, Path] = {}
    scanner: Scanner
    if ray:
        from pixelwall.bulk.on_ray import scan_on_ray

        scanner = partial(scan_on_ray, detector=loaded, address=ray_address, workers=workers, device=device)
    elif explain:
        scanner = partial(_explained, Firewall.load(loaded, device=device), explain, paths, heat_maps)
    else:
        scanner = partial(scan_jobs, firewall=Firewall.load(loaded, device=device))

    outcomes: Counter[str] = Counter()
    with _progress(paths) as advance, _results_stream(outcomes) as stream:
        if out:
            outcomes += scan_to_file(paths, out, scanner, fingerprint=loaded.fingerprint, on_progress=advance)
        else:
            for result in scanner(map(Job, walk(paths))):
                first = outcomes.total() == outcomes["skipped"]
                outcomes.update(filter(None, [result.outcome]))
                _print(result, stream, heat_maps.pop(result.path, None), as_json=as_json, first=first)
                advance(result, 0)
    images = outcomes.total() - outcomes["skipped"]
    counts = ", ".join(f"{outcomes[name]:,} {name}" for name in (*_COLOURS, "skipped"))
    note(counts if images else f"pixelwall: no image found ({outcomes['skipped']:,} skipped)")
    raise typer.Exit(1 if outcomes["adversarial"] else 2 if outcomes["error"] or not images else 0)


def _print(result: Result, stream: TextIO, heat_map: Path | None, *, as_json: bool, first: bool) -> None:
    """Rows go out as they come, so the table has fixed columns and the path last."""
    verdict = result.verdict
    if verdict is None:
        return
    if as_json:
        print(
            json.dumps(result.as_dict() | ({"heat_map": str(heat_map)} if heat_map else {})),
            file=stream,
            flush=True,
        )
        return
    if first:
        print(_ROW.format("VERDICT".ljust(11), "SCORE", "THRESHOLD", "PATH"), file=stream)
    name = verdict.verdict.ljust(11)
    if stream.isatty() and not os.environ.get("NO_COLOR"):
        name = typer.style(name, fg=_COLOURS[verdict.verdict])
    numbers = ("-" if number is None else f"{number:.2f}" for number in (verdict.score, verdict.threshold))
    text = (
        result.path
        + ("" if verdict.allowed else f": {verdict.reason}")
        + (f" -> {heat_map}" if heat_map else "")
    )
    print(_ROW.format(name, *numbers, printable(text)), file=stream, flush=True)


def _explained(
    firewall: Firewall, folder: Path, paths: list[str], heat_maps: dict[str, Path], jobs: Iterator[Job]
) -> Iterator[Result]:
    from pixelwall.bulk.scanning import entries_of
    from pixelwall.images.heatmap import overlay
    from pixelwall.images.outputs import OutputFolder
    from pixelwall.images.scaling import hidden_view

    outputs = OutputFolder(folder, paths, "heat map")
    entries = (entry for job in jobs if not outputs.wrote(job.found.path) for entry in entries_of(job))
    for result, source in entries:
        if source is None:
            yield result
            continue
        try:
            verdict, picture, heat = firewall.explain(source)
        except ImageError as error:
            verdict = Verdict.failed(str(error))
        else:
            hidden = hidden_view(picture) if verdict.kind == "scaling" else None
            drawn = hidden or overlay(picture, heat.float().numpy(), verdict.threshold or 0, verdict.region)
            heat_maps[result.path] = outputs.save(result.member or result.file, drawn)
        yield replace(result, verdict=verdict)


@contextmanager
def _progress(paths: list[str]) -> Iterator[Callable[[Result, int], None]]:
    from pixelwall.images.walk import walk

    with progress_bar() as bar:
        task, files, images = bar.add_task("Scanning", total=None), 0, 0

        def advance(result: Result, finished_before: int) -> None:
            nonlocal files, images
            files, images = files + result.ends_file, images + (result.verdict is not None)
            bar.update(task, completed=finished_before + files, description=f"{images:,} images; files")

        if not bar.disable:  # Counting millions of files must not hold up the first verdict.
            threading.Thread(
                target=lambda: bar.update(task, total=sum(1 for _ in walk(paths))), daemon=True
            ).start()
        yield advance


@contextmanager
def _results_stream(outcomes: Counter[str]) -> Iterator[TextIO]:
    """Stdout, kept for results alone: Ray prints there when it loses a worker.

    If the reader leaves, as `head` does, the scan stops quietly. Being unfinished, it never exits with 0.
    """
    stream = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            yield stream
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        raise typer.Exit(1 if outcomes["adversarial"] else 2) from None
