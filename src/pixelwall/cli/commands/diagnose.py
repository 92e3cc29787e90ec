"""`pixelwall diagnose`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pixelwall.cli.terminal import note, printable, track
from pixelwall.core.errors import ImageError, UsageError
from pixelwall.core.verdict import Verdict

if TYPE_CHECKING:
    from pixelwall.firewall.diagnose import Diagnosis


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or folders of them.")],
    out: Annotated[Path | None, typer.Option(help="A folder for attention maps, as <stem>.png.")] = None,
    detector: Annotated[
        Path | None, typer.Option(help="A detector folder, instead of the shipped one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU, if any.")
    ] = None,
) -> None:
    """Say what each flagged image does to a vision transformer's attention, and draw it.

    Exits with 2 if any image failed or none was found, else 0.
    """
    from pixelwall.images.outputs import OutputFolder
    from pixelwall.images.walk import find_images

    if not (files := list(find_images(paths))):
        raise UsageError("no image found")
    outputs = OutputFolder(out, files, "attention") if out else None

    from pixelwall.firewall.diagnose import FINDINGS, Diagnostician
    from pixelwall.firewall.standalone import Firewall

    diagnostician = Diagnostician(Firewall.load(detector, device=device), device=device)
    failed = False
    for file in track(files, "Diagnosing"):
        try:
            diagnosis = diagnostician.diagnose(file)
        except ImageError as error:
            failed, text, drawn = True, f"error: {error}", None
            facts = Verdict.failed(str(error)).as_dict() | dict.fromkeys(FINDINGS)
            if outputs:
                outputs.claim(file)  # So that another input with its name cannot pass for its result.
        else:
            facts, text = diagnosis.as_dict(), _described(diagnosis)
            drawn = outputs and str(outputs.save(file, diagnosis.figure()))
        if as_json:
            print(json.dumps({"path": str(file), **facts, "output": drawn}), flush=True)
        else:
            print(printable(f"{file}: {text}" + (f" -> {drawn}" if drawn else "")), flush=True)
    note(f"The attention is that of {diagnostician.adapter.name}." + " Add --out DIR to draw it." * (not out))
    raise typer.Exit(2 if failed else 0)


def _described(diagnosis: Diagnosis) -> str:
    from pixelwall.diagnosis.behaviours import DESCRIPTIONS

    verdict, found = diagnosis.verdict, diagnosis.finding
    if verdict.allowed:
        return f"clean: {verdict.reason}"
    if found is None:
        return f"{verdict.reason}; behaviour unknown: its repaired copy is still flagged"
    source = "typical of its cluster" if found.basis == "diagnoser" else "against its repaired copy"
    return (
        f"{verdict.reason}; {found.behaviour}: {DESCRIPTIONS[found.behaviour]} "
        f"({found.disruption.shift:.0%} moved, entropy {found.disruption.flattening:+.2f}, {source})"
    )
