"""Rebuilds the shipped detector."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pixelwall.fitting.shipped.build import Build
from pixelwall.fitting.shipped.recipe import Recipe
from pixelwall.models.runtime import pick_device


class Stage(StrEnum):
    gather = "gather"
    attack = "attack"
    train = "train"
    polish = "polish"
    referee = "referee"
    calibrate = "calibrate"


def rebuild(
    data: Annotated[
        Path, typer.Argument(help="A folder with manifest.csv. Only its clean `train` rows are read.")
    ],
    work: Annotated[Path, typer.Option(help="Holds each stage's result. Run again to resume.")] = Path(
        "work"
    ),
    until: Annotated[Stage, typer.Option(help="The last stage to run.")] = Stage.calibrate,
    recipe: Annotated[str, typer.Option(help="JSON that replaces fields of the recipe.")] = "{}",
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
) -> None:
    """Gather clean pictures, attack them, train, polish, referee and calibrate into WORK/detector."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pixelwall").setLevel(logging.INFO)
    build = Build(Recipe.model_validate_json(recipe), data, work, pick_device(device))
    getattr(build, until)()


if __name__ == "__main__":
    typer.run(rebuild)
