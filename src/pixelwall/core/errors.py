"""Errors that a user can act on. Each message names the cause and, where there is one, the fix."""

from collections.abc import Sequence


class PixelwallError(Exception):
    """Root of every error that Pixelwall raises on purpose."""


class UsageError(PixelwallError, ValueError):
    """An argument or setting cannot be used."""


class ImageError(PixelwallError):
    """An input is not an image that can be read in full."""


class ImageTooLargeError(ImageError):
    """An input is past a stated limit."""


class ModelError(PixelwallError):
    """A model or one of its layers cannot be found, loaded or hooked."""


class DetectorError(PixelwallError):
    """A saved detector or SAE is corrupt, too new, or made for something else."""


class AdversarialImageError(PixelwallError):
    """A protected model was given a flagged image. `indices` are the batch rows that hold one."""

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__(tuple(indices))
        self.indices = tuple(indices)

    def __str__(self) -> str:
        return f"adversarial image in batch rows {list(self.indices)}"
