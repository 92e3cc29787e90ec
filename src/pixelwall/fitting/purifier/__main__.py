"""Rebuilds the shipped purifier."""

import logging
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file

from pixelwall.fitting.purifier.pairs import Pairs
from pixelwall.fitting.purifier.training import Recipe, feature_losses, train
from pixelwall.fitting.shipped.corpus import seeded
from pixelwall.models.runtime import pick_device
from pixelwall.repair.purifier import Purifier


def rebuild(
    work: Annotated[
        Path, typer.Argument(help="The work folder of `pixelwall.fitting.shipped --until attack`.")
    ],
    recipe: Annotated[str, typer.Option(help="JSON that replaces fields of the recipe.")] = "{}",
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
) -> None:
    """Train on pixels, and then with the feature loss. The result is WORK/purifier.safetensors."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pixelwall").setLevel(logging.INFO)
    settings, place = Recipe.model_validate_json(recipe), pick_device(device)
    shards = sorted((work / "attacks").glob("*.safetensors"))
    if not shards:
        raise typer.BadParameter(f"{work / 'attacks'} holds no attacks")
    torch.manual_seed(settings.seed)
    rng, purifier = seeded(settings.seed, "purifier"), Purifier().to(place)
    pairs = Pairs(map(load_file, shards), place, rng)
    train(purifier, pairs, settings.warm_up)
    train(purifier, pairs, settings.pixels)
    train(purifier, pairs, settings.features, feature_losses(settings, place))
    purifier.save(work / "purifier.safetensors")


if __name__ == "__main__":
    typer.run(rebuild)
