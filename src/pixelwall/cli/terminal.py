"""What the commands share in writing to a terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def printable(text: object) -> str:
    """Spell out control characters and undecodable bytes, so that a file name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def note(message: object) -> None:
    """One line on stderr."""
    print(printable(message), file=sys.stderr)


def progress_bar() -> Progress:
    """A bar on stderr that is erased when done, and silent unless stderr is a terminal."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        # Rich 13, which LiteLLM pins, ends even a disabled bar with a blank line.
        console=Console(stderr=True, soft_wrap=True, quiet=not sys.stderr.isatty()),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )


def track[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with progress_bar() as bar:
        yield from bar.track(items, total=total, description=description)
