"""The ways in which decoders turn one frame into 8-bit RGB."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import ExifTags, Image, ImageCms

from pixelwall.images.decoders import PREMULTIPLIED
from pixelwall.images.profiles import transform_to_srgb

Rule = Callable[[Image.Image], Image.Image]
"""Turns a strip of a frame into RGB, pixel by pixel."""

_STRIP_PIXELS = 2**20
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def rules_for(frame: Image.Image) -> dict[str, Rule]:
    """The canonical rule under "", then those of other common decoders under a label for a verdict's reason.

    Model servers ignore profiles, so only the canonical rule applies one.
    """
    deep = frame.mode.startswith("I") or frame.mode == "F"
    eight_bit = _depth_scaling(frame) if deep else _eight_bit
    transparent = frame.has_transparency_data and not all(_opaque(eight_bit(s)) for _, s in strips(frame))
    profile = transform_to_srgb(frame.info.get("icc_profile"), _colour_mode(frame))

    def rule(background: str | None, profile: ImageCms.ImageCmsTransform | None = None) -> Rule:
        return lambda strip: _flatten(eight_bit(strip), background if transparent else None, profile)

    rules = {"": rule("white", profile)}
    if profile:
        rules["colour profile ignored"] = rule("white")
    if transparent:
        rules["colour under transparency"] = rule(None)
        rules["transparency on black"] = rule("black")
        if frame.info.get(PREMULTIPLIED):
            rules["premultiplied colour"] = lambda strip: strip.convert("RGB")
    if deep:
        rules["values clipped to 8 bits"] = _clipped
    if frame.format in ("JPEG", "MPO") and frame.mode == "CMYK" and "adobe" not in frame.info:
        rules["fourth channel ignored"] = _first_three_as_ycbcr
    return rules


def render(frame: Image.Image, rule: Rule) -> Image.Image:
    """The upright picture, built in strips so that the frame and the result are the only large buffers."""
    turn = orientation(frame)
    method = _ORIENTATIONS.get(turn)
    sideways, backwards = turn >= 5, turn in (3, 4, 6, 7)
    picture = Image.new("RGB", frame.size[::-1] if sideways else frame.size, None)
    for top, strip in strips(frame):
        start = frame.height - top - strip.height if backwards else top
        rgb = rule(strip)
        picture.paste(
            rgb if method is None else rgb.transpose(method), (start, 0) if sideways else (0, start)
        )
    return picture


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    if rows >= image.height:
        yield 0, image
        return
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def orientation(frame: Image.Image) -> int:
    """The EXIF orientation, 1 to 8."""
    try:
        value = frame.getexif().get(ExifTags.Base.Orientation)
        return int(value) if value in _ORIENTATIONS else 1
    except Exception:  # Damaged EXIF is common and can raise anything; the pixels are still good.
        return 1


def _colour_mode(frame: Image.Image) -> str:
    if frame.mode == "CMYK":
        return "CMYK"
    return "L" if frame.mode[0] in "1LIF" and frame.mode != "LAB" else "RGB"


def _eight_bit(strip: Image.Image) -> Image.Image:
    """As L, RGB or CMYK, or as LA or RGBA if the frame has any kind of transparency."""
    if strip.info.get(PREMULTIPLIED):
        strip = Image.merge("RGBa", strip.split())
    mode = _colour_mode(strip) + "A" * strip.has_transparency_data
    return strip if strip.mode == mode else strip.convert(mode)


def _opaque(strip: Image.Image) -> bool:
    return strip.getchannel("A").getextrema()[0] == 255


def _flatten(
    strip: Image.Image, background: str | None, profile: ImageCms.ImageCmsTransform | None
) -> Image.Image:
    mode = _colour_mode(strip)
    colour = strip if strip.mode == mode else strip.convert(mode)
    if profile:
        colour = profile.apply(colour)
    elif mode != "RGB":
        colour = colour.convert("RGB")
    if background is None:
        return colour
    canvas = Image.new("RGB", strip.size, background)
    canvas.paste(colour, mask=strip.getchannel("A"))
    return canvas


def _depth_scaling(frame: Image.Image) -> Rule:
    """Grey values of more than 8 bits, scaled from the range that they were most likely meant to have."""
    if frame.mode.startswith("I;16"):
        bits = getattr(frame, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        return partial(_scaled, low=0, step=2 ** (bits - 8))
    finite = (values[np.isfinite(values)] for values in (np.asarray(strip) for _, strip in strips(frame)))
    ends = [float(end) for values in finite if values.size for end in (values.min(), values.max())] or [0]
    low, high = min(ends), max(ends)
    if low < 0 or high > 65535:
        step = (high - low) / 255 or 1
    elif high > 255:
        return partial(_scaled, low=0, step=256)
    else:
        low, step = 0, 1 / 255 if frame.mode == "F" and high <= 1 else 1
    return partial(_scaled, low=low - step / 2, step=step)  # Half a step, so that values round.


def _scaled(strip: Image.Image, *, low: float, step: float) -> Image.Image:
    values = np.asarray(strip)
    grey = Image.fromarray(np.nan_to_num((values.astype(float) - low) / step).clip(0, 255).astype(np.uint8))
    if "transparency" in strip.info:
        grey.putalpha(Image.fromarray(values != strip.info["transparency"]))
    return grey


def _clipped(strip: Image.Image) -> Image.Image:
    """What `Image.convert("RGB")` does to deep grey."""
    return Image.fromarray(np.nan_to_num(np.asarray(strip)).clip(0, 255).astype(np.uint8)).convert("RGB")


def _first_three_as_ycbcr(strip: Image.Image) -> Image.Image:
    """What stb_image does with four channels and no Adobe marker. Pillow has inverted them."""
    channels = [channel.point(lambda value: 255 - value) for channel in strip.split()[:3]]
    return Image.merge("YCbCr", channels).convert("RGB")
