"""`pixelwall train-sae`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from pixelwall.cli import model_options as shared
from pixelwall.cli.terminal import printable
from pixelwall.core.errors import UsageError

_LAYER = re.compile(r"projector|(vision|language)\.\d+(\.mlp)?")


def command(
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGES...", help="Clean images: files or folders.")
    ],
    model: shared.Model,
    out: Annotated[Path, typer.Option(help="The folder for the SAEs. A killed run goes on from it.")],
    layers: Annotated[
        list[str] | None, typer.Option(help="Such as vision.0.mlp,projector. By default the paper's three.")
    ] = None,
    latents: shared.Latents = 4096,
    k: shared.TopK = 32,
    steps: Annotated[int | None, typer.Option(help="By default set from the number of images.")] = None,
    epochs: Annotated[int, typer.Option(help="Passes over the images.")] = 1,
    learning_rate: Annotated[
        float | None, typer.Option(help="By default set from the width and steps.")
    ] = None,
    batch_tokens: Annotated[int, typer.Option(help="Tokens a step, on each process.")] = 1024,
    buffer_tokens: Annotated[int, typer.Option(help="The most tokens held for one layer.")] = 65_536,
    buffer_images: Annotated[int, typer.Option(help="Images whose tokens are shuffled together.")] = 128,
    checkpoint_seconds: Annotated[float, typer.Option(help="The least time between checkpoints.")] = 60,
    preprocess: shared.Preprocess = None,
    revision: shared.Revision = None,
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train sparse autoencoders on a model's image tokens. Runs data-parallel under torchrun."""
    from pixelwall.images.walk import find_images

    # `--layers a b` leaves b among the images.
    stray = [path for path in images if layers and not path.exists() and _LAYER.fullmatch(str(path))]
    names = shared.parse_layers([*(layers or ()), *map(str, stray)])
    images = [path for path in images if path not in stray]
    shared.check_paths(images, out)
    settings = shared.parse_settings(preprocess)
    if not (files := list(find_images(images))):
        raise UsageError("found no images")

    from pixelwall.fitting.methods import paper_layers
    from pixelwall.fitting.sae_training import Stream, process_group, rank, train_saes
    from pixelwall.models.loading import load_model
    from pixelwall.sae.trainer import SaeConfig

    with process_group(device) as place:
        with shared.valid_settings():
            stream = Stream(
                batch_tokens=batch_tokens,
                buffer_tokens=buffer_tokens,
                buffer_images=buffer_images,
                epochs=epochs,
                checkpoint_seconds=checkpoint_seconds,
            )
            steps = stream.default_steps(len(files)) if steps is None else steps
            config = SaeConfig(latents=latents, k=k, steps=steps, learning_rate=learning_rate, seed=seed)
        adapter = load_model(model, revision=revision, preprocessing=settings, device=place)
        observer = shared.terminal_observer()
        stats = train_saes(adapter, files, names or paper_layers(adapter), out, config, stream, observer)
        if rank() == 0:
            for layer, (explained, dead) in stats.items():
                print(
                    f"{printable(layer)}: {explained:.1%} of variance explained, {dead:.1%} of latents dead"
                )
            print(f"Saved to {printable(out)}")
