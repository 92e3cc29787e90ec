"""`pixelwall evaluate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from pixelwall.cli.terminal import note, printable, progress_bar


def command(
    config: Annotated[
        Path, typer.Argument(metavar="CONFIG.toml", help="Data, attacks, defences and studies.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for report.html, results.json and images.jsonl.")],
    data: Annotated[
        Path | None, typer.Option(help="Where the config's data paths start; by default, its own folder.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run just this study. May be repeated.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", help="A line of TOML laid over the config: 'data.coco.test=10'."),
    ] = None,
    cache: Annotated[Path | None, typer.Option(help="For finished stages; by default OUT/cache.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="By default 8 on a CPU, else 128.")] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU, if any.")
    ] = None,
) -> None:
    """Attack models and defences as a config says, and write one report."""
    from pixelwall.evaluation.config import load_config
    from pixelwall.evaluation.lab import Lab
    from pixelwall.evaluation.run import REPORT, evaluate

    settings = load_config(config, changes or ())
    with progress_bar() as bar:

        def track(items: Sequence[Any], what: str) -> Iterator[Any]:
            task = bar.add_task(printable(what))
            yield from bar.track(items, task_id=task)
            bar.remove_task(task)

        lab = Lab(
            settings, cache or out / "cache", root=data, device=device, batch_size=batch_size, track=track
        )
        for name, findings in evaluate(lab, out, only or ()):
            print(printable(f"{name}: {findings.tables[0].title.lower()}"), flush=True)
            for row in findings.tables[0].rows:
                (_, subject), *cells = row.items()
                print(f"  {printable(subject)}")
                for column, cell in cells:
                    if cell is not None:
                        print(printable(f"    {column}: {cell}"))
            for warning in findings.warnings:
                note(f"warning: {name}: {warning}")
    note(f"wrote {out / REPORT}")
