"""`pixelwall fit`."""

from pathlib import Path
from typing import Annotated

import typer

from pixelwall.cli import model_options as shared
from pixelwall.cli.inputs import distinct_images
from pixelwall.cli.terminal import printable
from pixelwall.core.errors import UsageError


def command(
    model: shared.Model,
    clean: Annotated[list[Path], typer.Option(help="Clean images like the ones the model will get.")],
    out: Annotated[Path, typer.Option(help="The folder for the detector.")],
    attacked: Annotated[
        list[Path] | None, typer.Option(help="Attacked images. Without them, attacks are made.")
    ] = None,
    method: Annotated[
        str,
        typer.Option(
            help="refined, saegis, saegis-before-topk, dense, dense-ensemble, reconstruction, pip, "
            "eigenshield or attention-gating."
        ),
    ] = "refined",
    layers: Annotated[
        list[str] | None, typer.Option(help="Such as vision.0,projector. By default the method's own.")
    ] = None,
    fpr: Annotated[float, typer.Option(help="The share of clean images that may be flagged.")] = 0.01,
    preprocess: shared.Preprocess = None,
    revision: shared.Revision = None,
    saes: Annotated[
        Path | None, typer.Option(help="SAEs from train-sae or sparsify, instead of new ones.")
    ] = None,
    latents: shared.Latents = 4096,
    k: shared.TopK = 32,
    sae_steps: Annotated[int, typer.Option(help="Training steps of each new SAE.")] = 300,
    features: Annotated[
        int | None, typer.Option(min=1, help="SAE features kept a layer: 64 for refined, else 256.")
    ] = None,
    paper_threshold: Annotated[
        bool, typer.Option("--paper-threshold", help="Interpolate the quantile, which errs more than --fpr.")
    ] = False,
    surrogate: Annotated[list[str] | None, typer.Option(help="An encoder to make the attacks on.")] = None,
    attacks: Annotated[
        int | None, typer.Option(min=1, help="How many pictures to attack: 48, or more for attention-gating.")
    ] = None,
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Fit a calibrated detector to your own model, from clean images."""
    shared.check_paths([*clean, *(attacked or ())], out)
    settings = shared.parse_settings(preprocess)
    clean_files, attacked_files = distinct_images(clean), distinct_images(attacked or [])
    if attacked and not attacked_files:
        raise UsageError("--attacked holds no images")
    if both := {path.resolve() for path in clean_files} & {path.resolve() for path in attacked_files}:
        raise UsageError(f"{str(min(both))!r} is under both --clean and --attacked")

    from pixelwall.fitting.methods import GATING, find_method
    from pixelwall.fitting.options import FitOptions
    from pixelwall.fitting.recipe import Recipe, fit
    from pixelwall.models.loading import load_model
    from pixelwall.sae.files import load_saes
    from pixelwall.sae.trainer import SaeConfig

    with shared.valid_settings():
        sae = SaeConfig(latents=latents, k=k, steps=sae_steps, seed=seed)
    recipe = Recipe(
        method=method,
        layers=shared.parse_layers(layers),
        fpr=fpr,
        paper_threshold=paper_threshold,
        surrogates=surrogate or (),
        attacks=attacks,
        options=FitOptions(sae=sae, saes=load_saes(saes) if saes else {}, features=features, seed=seed),
    )
    if method != GATING:
        find_method(method)  # Both refuse before the model is loaded.
    recipe.split(len(clean_files))
    adapter = load_model(model, revision=revision, preprocessing=settings, device=device)
    detector, caught = fit(adapter, clean_files, attacked_files, recipe, shared.terminal_observer())
    detector.save(out)

    calibration = detector.record.calibration
    low, high = calibration.interval
    print(
        f"Fitted {method} on {printable(', '.join(detector.scorers[0].layers))} of {printable(adapter.name)}."
    )
    print(f"Threshold {calibration.threshold:.4g}, from {calibration.size:,} held-out clean images.")
    print(f"False alarms on such images: 95% interval {low:.2%} to {high:.2%}.")
    if caught is not None:
        print(f"Caught {caught.hits} of {caught.total} fresh attacks of the kind that it was fitted on.")
    print(f"Saved to {printable(out)}")
