"""How much one image file may hold."""

from dataclasses import dataclass, fields

from pixelwall.core.errors import ImageTooLargeError, UsageError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Checked against a file's headers, before any pixel is decoded."""

    bytes: int = 512 * 2**20
    pixels: int = 250_000_000
    """Over all frames."""
    frames: int = 1_000
    side: int = 65_500

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) < 1:
                raise UsageError(f"the limit on {field.name} must be at least 1")

    def check_bytes(self, size: int) -> None:
        if size > self.bytes:
            raise ImageTooLargeError(f"too large: {size:,} bytes, over the limit of {self.bytes:,}")

    def check_frame(self, size: tuple[int, int], *, frames: int = 1, pixels_before: int = 0) -> int:
        """Check the last of `frames` frames, and return the pixel total with it included."""
        width, height = size
        pixels = pixels_before + width * height
        if frames > self.frames:
            raise ImageTooLargeError(f"too large: over the limit of {self.frames:,} frames")
        if max(size) > self.side:
            raise ImageTooLargeError(
                f"too large: {width:,} x {height:,} pixels, over the limit of {self.side:,} a side"
            )
        if pixels > self.pixels:
            held = f"{width:,} x {height:,} pixels" if frames == 1 else f"{pixels:,} pixels by frame {frames}"
            raise ImageTooLargeError(f"too large: {held}, over the limit of {self.pixels:,} pixels")
        return pixels


DEFAULT_LIMITS = Limits()
