"""`pixelwall attack`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from pixelwall.cli.model_options import check_paths
from pixelwall.cli.terminal import note, printable, track
from pixelwall.core.errors import UsageError
from pixelwall.images.tables import read_text

if TYPE_CHECKING:
    from pixelwall.attacks.batch import FileAttack
    from pixelwall.attacks.defence import Defence

METHOD_HELP = (
    "On a classifier: fgsm, bim, pgd, mim, eot-pgd, cw, apgd, apgd-t, fab, deepfool, square. "
    "On encoders: feature-matching, m-attack, foa, ssa-cwa. On a VLM: jailbreak, fgsm, pgd, mim, cw, square. "
    "On DETR: detr-patch. Controls: noise, none."
)
TARGET_HELP = "A class number for a classifier, an image or folder for encoders, a sentence for a VLM."


def command(
    method: Annotated[str, Argument(help=METHOD_HELP)],
    paths: Annotated[list[Path], Argument(help="Image files or folders.")],
    out: Annotated[Path, Option(help="Gets <stem>.png and a manifest. A rerun resumes.")],
    model: Annotated[
        list[str] | None, Option(help="Hub name or folder. Repeat for several encoders.")
    ] = None,
    target: Annotated[str | None, Option(help=TARGET_HELP)] = None,
    eps: Annotated[float, Option(help="Largest change, in 1/255. 255 is unbounded.")] = 16,
    steps: Annotated[int | None, Option(help="Steps, or queries for square.")] = None,
    step_size: Annotated[float | None, Option(help="In 1/255. By default it follows from eps.")] = None,
    preset: Annotated[str, Option(help="quick suits a CPU; paper has the authors' settings.")] = "quick",
    setting: Annotated[list[str] | None, Option("--set", help="Any other setting, as NAME=VALUE.")] = None,
    sentences: Annotated[Path | None, Option(help="A file of sentences for a VLM, one a line.")] = None,
    prompt: Annotated[list[str] | None, Option(help="What a VLM is asked. Repeat for several.")] = None,
    prompts: Annotated[Path | None, Option(help="A file of prompts, one a line.")] = None,
    detector: Annotated[str | None, Option(help="Adapt to this detector: a folder, or `shipped`.")] = None,
    strategy: Annotated[str | None, Option(help="How to adapt: joint, orthogonal or selective.")] = None,
    size: Annotated[
        int | None, Option(min=1, help="First crop and resize each image to this square.")
    ] = None,
    crop: Annotated[bool, Option(help="Use a classifier's own centre crop, or stretch to fit.")] = True,
    tiles: Annotated[bool, Option(help="Let a VLM tile the image, or give it one view.")] = False,
    batch_size: Annotated[int | None, Option(min=1, help="By default 8; 4 for DETR; 1 for a VLM.")] = None,
    seed: Annotated[int, Option(max=2**63 - 1)] = 0,
    device: Annotated[str | None, Option(help="By default, the GPU if there is one.")] = None,
    overwrite: Annotated[bool, Option(help="Replace the results that --out already holds.")] = False,
) -> None:
    """Attack your own model, to see how it and its defences hold up."""
    from pixelwall.attacks.batch import FileAttack
    from pixelwall.attacks.methods import checked
    from pixelwall.attacks.recipe import Attacker, Recipe

    check_paths(paths if overwrite else (), out)  # A mistyped path must not cost the earlier results.
    settings = dict(map(_parse_setting, setting or ()))
    if steps is not None:
        settings["steps"] = steps
    if step_size is not None:
        settings["step_size"] = step_size / 255
    if detector == "":  # As an unset shell variable leaves it.
        raise UsageError("--detector is empty; give a folder, or `shipped`")
    if strategy and not detector:
        raise UsageError("--strategy needs --detector")
    if method == "detr-patch":
        unused = (
            target,
            detector,
            size,
            sentences,
            prompt,
            prompts,
            tiles,
            not crop,
            eps != 16,
            preset != "quick",
        )
        if any(unused) or len(model or ()) > 1:
            raise UsageError(
                "detr-patch is set by one --model, --steps, --step-size, --set, --batch-size and --seed"
            )
        run_options = {"batch_size": batch_size or 4, "seed": seed, "device": device, "overwrite": overwrite}
        return _train_patch(settings, model[0] if model else None, paths, out, run_options)
    fields: dict[str, Any] = {
        "method": method,
        "settings": settings,
        "preset": preset,
        "models": model or (),
        "eps": eps,
        "texts": _lines(sentences),
        "prompts": (*(prompt or ()), *_lines(prompts)),
        "crop": crop,
        "tiles": tiles,
        "adaptive": {"strategy": strategy or "joint"} if detector else None,
        "seed": seed,
    }
    kind = checked(Recipe, fields, "attack").model_kind()
    if target is not None and kind == "vlm":
        fields["texts"] = (target, *fields["texts"])
    elif target is not None and kind == "classifier":
        if not target.strip().isdecimal():
            raise UsageError(
                f"a classifier's target is a class number, not {target!r}; for others see --help"
            )
        fields["target_class"] = int(target)
    defence, defence_id = _defence(detector, device) if detector else (None, None)
    attacker = Attacker(checked(Recipe, fields, "attack"), device=device, defence=defence)
    run = FileAttack(
        attacker,
        paths,
        out,
        target=target if kind == "encoder" else None,
        size=size,
        batch_size=batch_size,
        defence_id=defence_id,
        overwrite=overwrite,
    )
    if kind == "vlm" and attacker.vlm.adapter.preprocessing.get("do_image_splitting") is False:
        note("attacking and judging the model on a single view; pass --tiles if you serve it with tiles")
    _report(run, out, defended=defence is not None)


def _train_patch(
    settings: dict[str, Any], model: str | None, paths: list[Path], out: Path, options: dict[str, Any]
) -> None:
    from pixelwall.attacks.methods import checked
    from pixelwall.attacks.patch import DetrPatch
    from pixelwall.attacks.patch_files import PatchRun
    from pixelwall.models.detr import DEFAULT_DETR

    run = PatchRun(checked(DetrPatch, settings, "detr-patch"), model or DEFAULT_DETR, paths, out, **options)
    list(track(run, "training the patch", total=len(run)))
    report = run.finish()
    for name, metrics in report["metrics"].items():
        print(f"{name:13}", *(f"{metric} {value:.3f}" for metric, value in metrics.items()), sep="  ")
    note(f"measured on {report['held_out']} pictures that the patch was not trained on")


def _report(run: FileAttack, out: Path, *, defended: bool) -> None:
    from pixelwall.attacks.batch import Failure

    records = []
    for result in track(run, "attacking", total=len(run)):
        if isinstance(result, Failure):
            note(f"{result.source}: {result.reason}")
            continue
        records.append(result)
        outcome = "succeeded" if result.success else "failed"
        verdict = {None: "", True: ", passed", False: ", flagged"}[result.passed]
        print(f"{printable(out / result.output)}: {outcome}{verdict}, largest change {result.linf}/255")
    summary = f"{sum(record.success for record in records)} of {len(records)} attacks succeeded"
    if defended:
        summary += (
            f"; {sum(bool(record.success and record.passed) for record in records)} also passed the detector"
        )
    note(summary)
    if run.failures:
        raise typer.Exit(2)


def _defence(detector: str, device: str | None) -> tuple[Defence, str]:
    import torch

    from pixelwall.attacks.defence import Defence
    from pixelwall.firewall.standalone import Firewall

    firewall = Firewall.load(None if detector == "shipped" else detector, device=device)

    def flags(pixels: torch.Tensor) -> torch.Tensor:
        return torch.tensor([not verdict.allowed for verdict in firewall.scan_many(pixels.cpu())])

    return Defence(soft_margin=firewall.soft_margin, flags=flags), firewall.fingerprint


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UsageError(f"--set takes NAME=VALUE, not {text!r}")
    with suppress(ValueError):
        value = json.loads(value)
    return name.replace("-", "_"), value


def _lines(path: Path | None) -> tuple[str, ...]:
    if path is None:
        return ()
    if "\0" in (text := read_text(path)):
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8")
    if lines := tuple(line.strip() for line in text.split("\n") if line.strip()):
        return lines
    raise UsageError(f"{path} is empty")
