"""The options that `fit` and `train-sae` share."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pixelwall.cli.terminal import note, track
from pixelwall.core.errors import UsageError

if TYPE_CHECKING:
    from pixelwall.fitting.observer import Observer

Model = Annotated[str, typer.Option(help="A hub name or a folder, for transformers or timm.")]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit.")]
Preprocess = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="An image processor setting, such as do_image_splitting=false."),
]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU, if any.")]
Latents = Annotated[int, typer.Option(help="Latents in each SAE. The paper uses 32768.")]
TopK = Annotated[int, typer.Option("--k", help="Latents kept for each token. The paper uses 64.")]


def parse_settings(pairs: Sequence[str] | None) -> dict[str, Any]:
    settings = {}
    for pair in pairs or ():
        name, _, text = (part.strip() for part in pair.partition("="))
        try:
            settings[name] = json.loads(text.lower())  # Python's False is JSON's false.
        except ValueError as error:
            raise UsageError(f"--preprocess takes NAME=VALUE with a JSON value, not {pair!r}") from error
    return settings


def parse_layers(values: Sequence[str] | None) -> list[str]:
    """Names given one an option, or parted by commas or spaces. A probe's question is kept whole."""
    groups = (
        [value] if value.startswith("probe:") else value.replace(",", " ").split() for value in values or ()
    )
    return list(dict.fromkeys(layer for group in groups for layer in group))


def check_paths(inputs: Sequence[Path], out: Path) -> None:
    """Fails now rather than after minutes of work."""
    if missing := [path for path in inputs if not path.exists()]:
        raise UsageError(f"{str(missing[0])!r} does not exist")
    if not (nearest := next(path for path in (out, *out.parents) if path.exists())).is_dir():
        raise UsageError(f"--out must be a folder, and {str(nearest)!r} is a file")


@contextmanager
def valid_settings() -> Iterator[None]:
    from pydantic import ValidationError

    from pixelwall.core.settings import describe_invalid

    try:
        yield
    except ValidationError as error:
        raise UsageError(describe_invalid(error).removeprefix(": ")) from error


def terminal_observer() -> Observer:
    from pixelwall.fitting.observer import Observer

    return Observer(track=track, skip=lambda path, error: note(f"left out {path}: {error}"))
