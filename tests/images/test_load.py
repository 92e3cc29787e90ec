import os
import random
import struct
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from pixelwall import ImageError, ImageTooLargeError, load_image
from pixelwall.images import decoders, render
from pixelwall.images.frames import peek_sizes
from pixelwall.images.limits import Limits
from pixelwall.images.readings import read_all
from tests.images.files import animation, chunk, encode, noise, png, rows

PIXELS = noise(24, 40, 3)
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]


@pytest.mark.parametrize("kind", FORMATS)
def test_formats_are_known_by_content(kind, tmp_path):
    (path := tmp_path / "picture.txt").write_bytes(encode(PIXELS, kind))
    picture = load_image(path)
    assert np.array_equal(picture, Image.open(path).convert("RGB"))
    assert (type(picture), picture.mode, picture.info) == (Image.Image, "RGB", {})


def test_heic_is_read_and_its_extra_is_named(monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 48), (200, 30, 90))).save(file := BytesIO(), quality=95)
    assert load_image(file.getvalue()).getpixel((60, 40)) == pytest.approx((200, 30, 90), abs=3)
    decoders._opener.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pixelwall\[heic\]"):
        load_image(file.getvalue())


def test_every_kind_of_source_gives_the_same_picture():
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255
    data = encode(PIXELS)
    flipped_twice = PIXELS[::-1].copy()[::-1]
    tensors = [tensor, tensor.double().requires_grad_(), tensor.half(), tensor - 3e-8]
    for source in [
        data,
        bytearray(data),
        memoryview(data),
        Image.open(BytesIO(data)),
        flipped_twice,
        *tensors,
    ]:
        assert np.array_equal(load_image(source), PIXELS)


@pytest.mark.parametrize(
    "source",
    [
        None,
        [PIXELS],
        PIXELS / 255,
        PIXELS.transpose(2, 0, 1),
        PIXELS[None],
        PIXELS[:0],
        torch.rand(8, 8, 3),
        torch.rand(1, 3, 8, 8),
        torch.zeros(3, 8, 8, dtype=torch.uint8),
        torch.full((3, 8, 8), 255.0),
        torch.full((3, 8, 8), -0.1),
        torch.tensor([[[0.5, float("nan")]]]),
        Image.new("RGB", (0, 4)),
        "nul\0byte.png",
    ],
)
def test_other_sources_are_refused(source):
    with pytest.raises(ImageError):
        load_image(source)


def test_the_callers_image_is_neither_shared_nor_changed():
    mine = Image.fromarray(PIXELS)
    mine.info["note"] = "kept"
    load_image(mine).paste("red", (0, 0, 9, 9))
    assert np.array_equal(mine, PIXELS) and mine.info == {"note": "kept"}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_orientation_is_applied_once(kind, turn, monkeypatch):
    monkeypatch.setattr(render, "_STRIP_PIXELS", 200)
    (exif := Image.Exif())[0x0112] = turn
    data = encode(PIXELS, kind, exif=exif)
    picture = load_image(data)
    assert picture.size == ((24, 40) if turn > 4 else (40, 24))
    assert np.array_equal(picture, ImageOps.exif_transpose(Image.open(BytesIO(data))))
    assert np.array_equal(load_image(picture), picture)


def test_damaged_exif_and_profiles_do_not_cost_the_picture():
    assert np.array_equal(load_image(encode(PIXELS, exif=b"Exif\0\0junk", icc_profile=b"junk")), PIXELS)


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "LAB"])
def test_modes(mode):
    image = Image.fromarray(PIXELS).convert(mode)
    assert np.array_equal(load_image(image), image.convert("RGB"))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 128 * 257, 65535], "<u2"),
        ([0, 128 * 257, 65535], ">u2"),
        ([0, 128 * 257, 65535], "i4"),
        ([-1000, 4, 1000], "i4"),
        ([np.nan, 128 / 255, 1], "f4"),
        ([0, 128, 255], "f4"),
    ],
)
def test_deep_values_are_scaled(values, dtype):
    picture = load_image(encode(np.array([values], dtype), "TIFF"))
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("line", "depth", "colour", "key"),
    [
        (b"\x50", 4, 0, b"\0\x05"),
        (b"\x40", 2, 0, b"\0\x01"),
        (b"\x12\x34\0\0", 16, 0, b"\x12\x34"),
        (b"\x12\x34" * 3 + bytes(6), 16, 2, b"\x12\x34" * 3),
        (b"\x12" * 3 + bytes(3), 8, 2, b"\0\x12" * 3),
    ],
)
def test_colour_keys_at_every_depth(line, depth, colour, key):
    data = png(2, 1, chunk(b"tRNS", key), chunk(b"IDAT", rows(line)), depth=depth, colour=colour)
    picture = load_image(data)
    assert np.asarray(picture).tolist() == [[[255] * 3, [0] * 3]]
    assert b"tRNS" not in encode(picture)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_truncated_files_fail_even_if_the_host_lets_pillow_pad_them(kind, lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = encode(noise(64, 64, 3), kind)
    with pytest.raises(ImageError, match="truncated"):
        load_image(data[: len(data) * 2 // 3])


def test_errors_name_their_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    causes = [
        (b"", "empty"),
        (b"<html>", "not a recognised image"),
        (encode(PIXELS, "PPM"), "unsupported format: Netpbm"),
        (tmp_path / "absent.png", "No such file"),
        (tmp_path / "pipe.png", "not a regular file"),
        (tmp_path, "not a regular file"),
    ]
    for source, cause in causes:
        with pytest.raises(ImageError, match=cause):
            load_image(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*FORMATS, "MPO"])
def test_damage_gives_a_picture_or_an_image_error(kind):
    frames = [noise(16, 16, 3, seed=seed) for seed in range(2)]
    data = encode(frames[0], kind) if kind in ("JPEG", "BMP") else animation(frames, kind)
    rng, refused = random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[rng.randrange(min(len(data), rng.choice([60, 300, 10_000])))] = rng.randrange(256)
        try:
            assert {each.picture.mode for each in read_all(damaged, limits=Limits(pixels=10**5))} == {"RGB"}
        except ImageError:
            refused += 1
    assert refused


def tiled_tiff(side):
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: side, 323: side, 324: 8, 325: 1}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


def gif_frame(width, height):
    return b"," + struct.pack("<4HB", 0, 0, width, height, 0) + b"\x02\x02\x44\x01\0"


GIF_HEAD = b"GIF89a\x01\0\x01\0\0\0\0"
BOMBS = {
    "pixels": png(16_000, 16_000, chunk(b"IDAT")),
    "side": png(65_501, 1, chunk(b"IDAT")),
    "frames": GIF_HEAD + gif_frame(1, 1) * 1001,
    "growing canvas": GIF_HEAD + gif_frame(1, 1) + gif_frame(12_000, 12_000) + gif_frame(1, 1),
    "tiles": tiled_tiff(32_768),
    "EXIF": b"\xff\xd8" + (b"\xff\xe1\0\x48Exif" + bytes(66)) * 8000 + encode(PIXELS, "JPEG")[2:],
    "declared frames": png(1, 1, chunk(b"acTL", b"\xff" * 8), chunk(b"IDAT", rows(b"\0"))),
    "scans": encode(PIXELS, "JPEG", progressive=True)[:-2] + b"\xff\xda\0\x08\x01\x01\0\x01\x3f\0" * 600,
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused_before_decoding(name, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    with pytest.raises(ImageTooLargeError):
        load_image(BOMBS[name])


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_limits_are_inclusive_and_cover_all_frames(kind):
    data = animation([noise(16, 20, 3, seed=seed) for seed in range(3)], kind)
    exact = {"bytes": len(data), "pixels": 960, "frames": 3, "side": 20}
    assert load_image(data, limits=Limits(**exact)).size == (20, 16)
    assert peek_sizes(data, Limits(**exact)) == [(20, 16)] * 3
    for name, value in exact.items():
        with pytest.raises(ImageTooLargeError):
            load_image(data, limits=Limits(**{name: value - 1}))


@pytest.mark.parametrize("kind", ["TIFF", "WEBP", "PNG"])
def test_our_limit_decides_and_pillows_is_left_as_found(kind, monkeypatch):
    data = encode(PIXELS, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(decoders, "_PILLOW_PIXELS", 100)
    assert load_image(data).size == (40, 24)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_reading_images_does_not_import_torch():
    code = "import sys, pixelwall.images.load; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
