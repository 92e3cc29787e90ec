"""Clean pictures drawn from a seed, for kinds that no gathered source has enough of."""

import string
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from pixelwall.fitting.distortions import RESAMPLERS, log_uniform, pick, resaved, to_picture
from pixelwall.fitting.treatments import noise_field

Size = tuple[int, int]
Colour = tuple[int, ...]
Renderer = Callable[[Generator, Size, Sequence[Image.Image]], Image.Image]
"""Takes photos to place on the page, which must come from the same split."""

_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "STIXGeneral", "cmss10", "cmr10")


@cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _colour(rng: Generator, low: int = 0, high: int = 256) -> Colour:
    return tuple(rng.integers(low, high, 3).tolist())


def _words(rng: Generator, length: int) -> str:
    return "".join(
        rng.choice(list(string.ascii_lowercase * 3 + "eaoitn" * 4 + "ATSMP0123.,:" + " " * 22), length)
    )


def _write(
    page: Image.Image, rng: Generator, box: Sequence[int], ink: Colour, subpixel: bool = False
) -> None:
    """Fills a box with lines of text, with the colour fringes of LCD smoothing if asked."""
    size, scale = round(log_uniform(rng, 8, 26)), 3 if subpixel else 1
    width, height = box[2] - box[0], box[3] - box[1]
    mask = Image.new("L", (width * scale, height * scale))
    font, draw = _font(pick(rng, _FONTS), size * scale), ImageDraw.Draw(mask)
    for top in range(0, height - size // 2, round(size * rng.uniform(1.15, 1.9))):
        draw.text((0, top * scale), _words(rng, int(width / size * rng.uniform(1, 2.2)) + 1), 255, font)
    if subpixel:
        mask = mask.resize((width * 3, height), Image.Resampling.BOX).filter(ImageFilter.BoxBlur((1, 0)))
    cover = np.asarray(mask, np.float32).reshape(height, width, scale) / 255
    under = np.asarray(page.crop((box[0], box[1], box[2], box[3])), np.float32)
    page.paste(to_picture(under + (np.array(ink, np.float32) - under) * cover), (box[0], box[1]))


def web_page(rng: Generator, size: Size, photos: Sequence[Image.Image]) -> Image.Image:
    dark, subpixel = rng.random() < 0.25, rng.random() < 0.4
    paper, ink = ((0, 60), (170, 256)) if dark else ((235, 256), (0, 90))
    page = Image.new("RGB", size, _colour(rng, *paper))
    top = 0
    while top < size[1]:
        height, left = int(rng.integers(30, 240)), int(rng.integers(0, 30))
        while left < size[0]:
            width = int(rng.integers(60, 420))
            box = (left, top, left + width, top + height)
            content = pick(rng, ("text", "panel", "photo", "nothing"), (5, 2, 2, 1))
            if content == "photo":
                page.paste(pick(rng, photos).resize((width, height), pick(rng, RESAMPLERS)), box)
            elif content == "panel":
                ImageDraw.Draw(page).rounded_rectangle(box, int(rng.integers(12)), _colour(rng), _colour(rng))
                _write(page, rng, (left + 8, top + 8, box[2] - 8, box[3] - 8), _colour(rng), subpixel)
            elif content == "text":
                _write(page, rng, box, _colour(rng, *pick(rng, (ink, ink, (0, 256)))), subpixel)
            left += width + int(rng.integers(4, 40))
        top += height + int(rng.integers(4, 30))
    return page


def scanned_page(rng: Generator, size: Size, photos: Sequence[Image.Image]) -> Image.Image:
    paper = _colour(rng, *pick(rng, ((245, 256), (200, 225))))
    page = Image.new("RGB", size, paper)
    for top in range(20, size[1] - 60, 160):
        _write(page, rng, (25, top, size[0] - 25, top + 145), (int(rng.integers(0, 110)),) * 3)
    page = page.rotate(rng.normal(0, 1), Image.Resampling.BICUBIC, fillcolor=paper)
    grain = noise_field(rng, size, rng.uniform(1, 3), pick(rng, (1, 3))) * rng.uniform(0, 9)
    page = to_picture(np.asarray(page) + grain + noise_field(rng, size, 150, 1) * rng.uniform(0, 10))
    if rng.random() < 0.25:
        return to_picture(255.0 * (np.asarray(page.convert("L")) > 170))
    return resaved(page, "JPEG", quality=int(rng.integers(40, 95)))


def chart(rng: Generator, size: Size, photos: Sequence[Image.Image]) -> Image.Image:
    """Dense scatter plots, noisy lines and heat maps: the busiest charts that people make."""
    large = (size[0] * 2, size[1] * 2)
    page = Image.new("RGB", large, pick(rng, ("white", "white", "#eaeaf2", "#111111")))
    draw, style = ImageDraw.Draw(page, "RGBA"), pick(rng, ("scatter", "lines", "heat"))
    if style == "heat":
        cells = int(log_uniform(rng, 8, 250))
        values = noise_field(rng, (cells, cells), log_uniform(rng, 1, 10), 1)[..., 0] / 5 + 0.5
        colours = matplotlib.colormaps[pick(rng, ("viridis", "jet", "coolwarm", "magma"))](values)
        page = to_picture(255 * colours[..., :3]).resize(large, Image.Resampling.NEAREST)
    for _ in range(0 if style == "heat" else rng.integers(1, 9)):
        colour, count = (*_colour(rng), int(rng.integers(90, 256))), int(log_uniform(rng, 30, 1500))
        if style == "scatter":
            radius = rng.uniform(1.5, 7)
            for point in rng.normal(rng.uniform(0.2, 0.8, 2), rng.uniform(0.05, 0.3), (count, 2)) * large:
                draw.circle(point.tolist(), radius, colour)
        else:
            walk = rng.uniform(0.2, 0.8) + rng.normal(0, 0.3 / count**0.5, count).cumsum()
            points = np.stack([np.linspace(0, 1, count), walk + rng.normal(0, 0.02, count)], 1) * large
            draw.line(points.ravel().tolist(), colour, int(rng.integers(1, 5)))
    page = page.reduce(2)
    _write(page, rng, (0, 0, 36, size[1]), (60, 60, 60))
    return page


def matrix_code(rng: Generator, size: Size, photos: Sequence[Image.Image]) -> Image.Image:
    """The look of a QR code: random modules and three finder squares."""
    count = 17 + 4 * int(log_uniform(rng, 1, 40))
    modules = rng.random((count, count)) < 0.5
    finder = np.isin(np.maximum(*abs(np.mgrid[-3:4, -3:4])), (0, 1, 3))
    modules[:7, :7] = modules[:7, -7:] = modules[-7:, :7] = finder
    ink, paper = pick(rng, (((0, 0, 0), (255, 255, 255)), (_colour(rng, 0, 140), _colour(rng, 190))))
    code = to_picture(np.where(np.pad(modules, 4)[..., None], ink, paper))
    code = code.resize((min(size),) * 2, pick(rng, (Image.Resampling.NEAREST,) * 3 + RESAMPLERS))
    return code.rotate(pick(rng, (0, rng.normal(0, 8))), Image.Resampling.BICUBIC, fillcolor=paper)


def pattern(rng: Generator, size: Size, photos: Sequence[Image.Image]) -> Image.Image:
    """Procedural art: heaps of shapes, marbling, weaves and pixel art."""
    palette = rng.normal(_colour(rng, 50, 206), log_uniform(rng, 10, 110), (rng.integers(3, 40), 3)).clip(
        0, 255
    )
    style = pick(rng, ("shapes", "marble", "weave", "pixels"), (3, 3, 3, 1))
    if style == "pixels":
        small = pick(rng, photos).resize((int(log_uniform(rng, 16, 110)),) * 2)
        return small.resize(size, pick(rng, (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)))
    if style == "shapes":
        page = Image.new("RGB", (size[0] * 2, size[1] * 2))
        draw, least = ImageDraw.Draw(page), log_uniform(rng, 3, 14)
        for radius in np.sort(least / rng.uniform(0.002, 1, int(size[0] * size[1] / least**2 / 2)) ** 0.5)[
            ::-1
        ]:
            x, y = rng.random(2) * page.size
            colour = tuple(palette[rng.integers(len(palette))].astype(int).tolist())
            draw.regular_polygon((x, y, float(radius)), int(rng.integers(3, 9)), rng.uniform(0, 90), colour)
        return page.reduce(2)
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32)
    slope = rng.uniform(0.6, 1.6)
    warp = sum(noise_field(rng, size, 2.0**n, 1)[..., 0] * 2 ** ((n - 7) * slope) for n in range(1, 8))
    if style == "marble":
        position = (np.sin(warp * log_uniform(rng, 0.4, 5)) + 1) / 2 * (len(palette) - 1)
        return to_picture(np.stack([np.interp(position, range(len(palette)), c) for c in palette.T], -1))
    period = log_uniform(rng, 1.5, 9)
    u, v = (x + 3 * warp) / period, (y + rng.uniform(-0.3, 0.3) * x + 3 * warp) / period
    over = (np.floor(u) + np.floor(v)) % rng.integers(2, 5) < 1
    threads = palette[(np.where(over, u, v) // rng.integers(1, 14)).astype(int) % len(palette)]
    shade = 1 - rng.uniform(0.1, 0.5) * np.cos(np.pi * np.where(over, u, v)) ** 2
    return to_picture(threads * shade[..., None] + noise_field(rng, size, 1.3, 1) * rng.uniform(0, 14))


RENDERERS: dict[str, Renderer] = {
    "rendered page": web_page,
    "rendered scan": scanned_page,
    "rendered chart": chart,
    "matrix code": matrix_code,
    "procedural art": pattern,
}
