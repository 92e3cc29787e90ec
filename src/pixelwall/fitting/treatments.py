"""Harmless things that add fine texture to a picture. A detector must learn to let them pass."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from pixelwall.fitting.distortions import RESAMPLERS, log_uniform, pick, resaved, to_picture

Treatment = Callable[[Image.Image, Generator], Image.Image]


def noise_field(rng: Generator, size: tuple[int, int], grain: float, channels: int = 3) -> np.ndarray:
    """Gaussian noise [height, width, channels] of unit deviation whose blobs are about `grain` pixels."""
    shape = (channels, max(2, round(size[1] / grain)), max(2, round(size[0] / grain)))
    resampler = pick(rng, RESAMPLERS)
    planes = [
        Image.fromarray(plane).resize(size, resampler) for plane in rng.standard_normal(shape, np.float32)
    ]
    field = np.stack([np.asarray(plane) for plane in planes], -1)
    return field / field.std()


def added_noise(picture: Image.Image, rng: Generator) -> Image.Image:
    pixels = np.asarray(picture, np.float32)
    strength = log_uniform(rng, 2, 28)
    shape = pick(rng, ("gaussian", "uniform", "signs", "clipped", "specks"), (4, 2, 1, 1, 1))
    grain = pick(rng, (1, rng.uniform(1, 4)), (3, 1)) if shape == "gaussian" else 1
    noise = noise_field(rng, picture.size, grain, pick(rng, (1, 3, 3)))
    if shape == "specks":
        return to_picture(np.where(abs(noise) > rng.uniform(1.8, 3), 255 * (noise > 0), pixels))
    if shape == "uniform":
        noise = 2 * rng.random(noise.shape, np.float32) - 1
    elif shape != "gaussian":
        noise = np.sign(noise) if shape == "signs" else noise.clip(-1, 1)
    return to_picture(pixels + strength * noise)


def camera_noise(picture: Image.Image, rng: Generator) -> Image.Image:
    """Shot and read noise in linear light, with the blotchy colour that demosaicing leaves."""
    light = (np.asarray(picture, np.float32) / 255) ** 2.2 * log_uniform(rng, 0.05, 1)
    deviation = np.sqrt(log_uniform(rng, 2e-4, 1.5e-2) * light + log_uniform(rng, 1e-6, 1e-4))
    noise = noise_field(rng, picture.size, rng.uniform(1, 2), pick(rng, (1, 3)))
    noise = noise + rng.uniform(0, 0.9) * noise_field(rng, picture.size, log_uniform(rng, 1.5, 8))
    noisy = to_picture(255 * ((light + deviation * noise).clip(0) * rng.uniform(1, 2)) ** (1 / 2.2))
    if rng.random() < 0.3:  # In-camera smoothing and sharpening turn grain into worms.
        noisy = noisy.filter(ImageFilter.SMOOTH_MORE).filter(ImageFilter.UnsharpMask(2, 150, 0))
    return noisy


def sharpened(picture: Image.Image, rng: Generator) -> Image.Image:
    mask = ImageFilter.UnsharpMask(log_uniform(rng, 0.6, 5), int(rng.uniform(80, 350)), int(rng.integers(3)))
    filters: list[ImageFilter.Filter] = [
        mask,
        ImageFilter.SHARPEN(),
        ImageFilter.EDGE_ENHANCE(),
        ImageFilter.DETAIL(),
    ]
    return picture.filter(pick(rng, filters, (5, 1, 1, 1)))


def dithered(picture: Image.Image, rng: Generator) -> Image.Image:
    style = pick(rng, ("adaptive", "web", "mono", "ordered", "flat"), (3, 2, 1, 2, 1))
    if style == "ordered":
        bayer = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]]) / 16
        step = 255 / rng.integers(1, 16)
        offsets = bayer[np.arange(picture.height)[:, None] % 4, np.arange(picture.width) % 4, None]
        return to_picture(np.floor(np.asarray(picture) / step + offsets) * step)
    if style in ("mono", "web"):
        return picture.convert("1" if style == "mono" else "P").convert("RGB")
    flat = picture.quantize(2 ** int(rng.integers(2, 9)), Image.Quantize.FASTOCTREE)
    return (flat if style == "flat" else picture.quantize(palette=flat)).convert("RGB")


def halftoned(picture: Image.Image, rng: Generator) -> Image.Image:
    """Dot screens at printers' angles, blended with the picture as a scanner's blur would."""
    y, x = np.mgrid[: picture.height, : picture.width].astype(np.float32) * (2 * np.pi / rng.uniform(2.5, 9))
    mono = rng.random() < 0.4
    pixels = np.asarray(picture.convert("L").convert("RGB") if mono else picture, np.float32)
    angles = np.radians([45] if mono else [15, 75, 0]).tolist()
    dots = [np.cos(x * np.cos(a) + y * np.sin(a)) + np.cos(y * np.cos(a) - x * np.sin(a)) for a in angles]
    inked = 255 * (0.5 + (pixels / 255 - 0.5 - np.stack(dots, -1) / 4) * rng.uniform(2, 12)).clip(0, 1)
    return to_picture(pixels + (inked - pixels) * min(1, rng.uniform(0.1, 1.6)))


def heavy_jpeg(picture: Image.Image, rng: Generator) -> Image.Image:
    return resaved(picture, "JPEG", quality=int(rng.integers(5, 35)))


def vivid(picture: Image.Image, rng: Generator) -> Image.Image:
    """Strong colour and contrast, which also magnify whatever noise and blocks the file had."""
    picture = ImageEnhance.Color(picture).enhance(rng.uniform(1.3, 3.5))
    return (
        ImageOps.equalize(picture)
        if rng.random() < 0.3
        else ImageOps.autocontrast(picture, rng.uniform(0, 8))
    )


def painted(picture: Image.Image, rng: Generator) -> Image.Image:
    """Short brush strokes in unevenly mixed colours."""
    canvas = picture.copy()
    draw, pixels = ImageDraw.Draw(canvas), np.asarray(picture)
    width, length = int(rng.integers(1, 5)), log_uniform(rng, 2, 16)
    count = int(picture.width * picture.height / max(16, width * length))
    x, y = rng.integers(0, picture.width, count), rng.integers(0, picture.height, count)
    angle = noise_field(rng, picture.size, 40, 1)[y, x, 0] + rng.normal(0, rng.uniform(0, 0.6), count)
    tint = rng.normal(0, rng.uniform(1, 12), (count, 3)) + rng.normal(0, rng.uniform(2, 20), (count, 1))
    strokes = np.stack([x, y, x + length * np.cos(angle), y + length * np.sin(angle)], 1)
    for stroke, colour in zip(
        strokes.tolist(), (pixels[y, x] + tint).clip(0, 255).astype(int).tolist(), strict=True
    ):
        draw.line(stroke, tuple(colour), width)
    return canvas.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1)))


TREATMENTS: dict[str, Treatment] = {
    "added noise": added_noise,
    "camera noise": camera_noise,
    "sharpened": sharpened,
    "dithered": dithered,
    "halftone": halftoned,
    "heavy JPEG": heavy_jpeg,
    "vivid": vivid,
    "brush strokes": painted,
}
