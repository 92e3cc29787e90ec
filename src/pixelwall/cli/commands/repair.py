"""`pixelwall repair`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from pixelwall.cli.terminal import note, printable, track
from pixelwall.core.errors import ImageError
from pixelwall.core.verdict import Verdict

_OUTCOMES = ("passed", "purified", "repaired", "blocked", "error")


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder for <stem>.png. No input is ever overwritten.")],
    method: Annotated[
        str | None,
        typer.Option(help="dithered (default), bent, purifier, blur, jpeg, shift, eigenshield or diffpure."),
    ] = None,
    detector: Annotated[
        Path | None, typer.Option(help="A detector folder, instead of the shipped one.")
    ] = None,
    purify: Annotated[bool, typer.Option("--purify", help="Repair images that are not flagged too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU, if any.")
    ] = None,
) -> None:
    """Repair flagged images and copy clean ones. One that is still flagged is blocked, and not written.

    Exits with 1 if any is blocked, else 2 if any failed or none was found, else 0.
    """
    from pixelwall.images.walk import find_images

    if not (files := list(find_images(paths))):
        note("pixelwall: no image found")
        raise typer.Exit(2)

    from pixelwall.firewall.repairer import Repairer
    from pixelwall.firewall.standalone import Firewall
    from pixelwall.images.outputs import OutputFolder

    repairer = Repairer(Firewall.load(detector, device=device), method, purify=purify, device=device)
    outputs = OutputFolder(out, files, "repair")
    outcomes: Counter[str] = Counter()
    for file in track(files, "Repairing"):
        outcome, written = "error", None
        try:
            result = repairer.repair(file)
        except ImageError as error:
            before = after = Verdict.failed(str(error))
        else:
            outcome, before, after = result.outcome, result.before, result.after
            written = result.picture and outputs.save(file, result.picture)
        if not written:
            # Neither another input with its name nor an earlier run's copy may pass for its result.
            place = outputs.claim(file)
            if outcome == "blocked":
                place.unlink(missing_ok=True)
        outcomes[outcome] += 1
        if as_json:
            facts = {"path": str(file), "outcome": outcome, "output": written and str(written)}
            print(json.dumps(facts | before.as_dict() | {"score_after": after.score}), flush=True)
        else:
            ending = f" -> {written}" if written else f": {after.reason}"
            print(f"{outcome:8}  {printable(f'{file}{ending}')}", flush=True)
    note(", ".join(f"{outcomes[name]:,} {name}" for name in _OUTCOMES if outcomes[name]))
    raise typer.Exit(1 if outcomes["blocked"] else 2 if outcomes["error"] else 0)
