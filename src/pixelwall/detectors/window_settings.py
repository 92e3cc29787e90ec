"""The numbers that a window detector is saved with, beside its weights."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pixelwall.core.settings import Settings


class Search(Settings):
    """A square region in which to look for one kind of attack."""

    kind: str
    side: PositiveInt
    """In pixels of the window."""
    offset: float = 0.0
    """Taken off its score. Small regions are more numerous and noisier, so they need more evidence."""


class Appeal(Settings):
    """When to ask for a further opinion on one kind of attack, and how it moves that kind's votes."""

    kind: str
    between: tuple[float, float]
    """A window's score for the kind must lie in this range."""
    weight: float = 1.0
    offset: float = 0.0
    """Taken off the weighted opinion."""


class WindowSettings(Settings):
    """The `preprocessing` of a detector whose views are `windows`."""

    side: PositiveInt = 224
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    searches: tuple[Search, ...] = Field(min_length=1)
    bound: PositiveFloat = 10.0
    """No token's vote passes this, so a few extreme tokens can neither raise nor hide an alarm."""
    max_windows: PositiveInt = 12
    doubt: tuple[float, float] = (-2.0, 3.5)
    """A window scoring in this range gets a second look: turned, shifted and enlarged, then averaged."""
    shared: tuple[str, ...] = ()
    """For these kinds the second look is the screen's: its votes are averaged with the backbone's."""
    refereed: tuple[Appeal, ...] = ()
    """Heard by the `referee` part, after the second look."""
    disturbed: tuple[Appeal, ...] = ()
    """Heard last, as they cost most. The opinion is the window's `instability` in the whole model."""
    allowance: NonNegativeFloat = 0.0
    """The threshold rises by this for each doubling of the pixels past one window."""
    clear_below: float | None = None
    """On a CPU, a window that the screen scores under this need not be shown to the backbone."""
    keyed_offset: float | None = None
    """Taken off the score of a look that is keyed to a secret. None if the detector takes no such look."""
    keyed_gap: PositiveFloat | None = None
    """The keyed look also counts by how far it passes the first score, less this."""

    @property
    def sides(self) -> tuple[int, int]:
        """Of a window, and of the enlarged one in a second look."""
        return self.side, self.side + self.side // 4
