import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms

from pixelwall import ImageError, load_image
from pixelwall.images import render
from pixelwall.images.readings import read_all
from tests.images.files import animation, chunk, encode, noise, png, rows

SECRET = noise(24, 40, 3)
FRAMES = [noise(24, 40, seed=seed) for seed in range(3)]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_BLUE_SWAPPED = SRGB.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")


def readings(source):
    return {reading.label: np.asarray(reading.picture) for reading in read_all(source)}


def with_alpha(colour, alpha):
    return np.dstack([colour, np.broadcast_to(np.uint8(alpha), colour.shape[:2])])


@pytest.mark.parametrize(
    "data",
    [
        encode(SECRET),
        encode(with_alpha(SECRET, 255)),
        encode(SECRET, icc_profile=SRGB),
        encode(np.zeros((4, 4), np.uint16)),
    ],
    ids=["plain", "opaque alpha", "sRGB profile", "black 16-bit"],
)
def test_an_unambiguous_file_has_one_reading(data):
    (reading,) = read_all(data)
    assert reading.canonical and reading.label == ""
    assert np.array_equal(reading.picture, Image.open(BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True, "exact": True})]
)
def test_colour_under_transparency(kind, options):
    found = readings(encode(with_alpha(SECRET, 0), kind, **options))
    assert (found[""] == 255).all()
    assert np.array_equal(found["colour under transparency"], SECRET)


def test_a_picture_drawn_in_alpha_shows_only_on_black():
    found = readings(encode(with_alpha(np.full_like(SECRET, 255), SECRET[..., 0])))
    assert list(found) == ["", "transparency on black"]
    assert np.array_equal(found["transparency on black"][..., 1], SECRET[..., 0])


def test_a_transparent_palette():
    image = Image.fromarray(SECRET).quantize()
    found = readings(encode(image, transparency=bytes(256)))
    assert (found[""] == 255).all()
    assert np.array_equal(found["colour under transparency"], image.convert("RGB"))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_colour_stored_under_premultiplied_alpha(compression):
    straight, premultiplied = (struct.pack("<HHIH", 338, 3, 1, meaning) for meaning in (2, 1))
    alpha = np.where(np.arange(40) < 20, 0, 200).astype(np.uint8)
    data = encode(with_alpha(SECRET, alpha), "TIFF", compression=compression).replace(straight, premultiplied)
    found = readings(data)
    assert np.array_equal(found["premultiplied colour"], SECRET)
    assert np.array_equal(found[""], load_image(Image.open(BytesIO(data))))


def test_a_picture_in_the_low_byte_of_16_bit_grey():
    found = readings(encode(SECRET[..., 0].astype(np.uint16)))
    assert not found[""].any()
    assert np.array_equal(found["values clipped to 8 bits"][..., 0], SECRET[..., 0])


def test_a_profile_is_both_applied_and_ignored():
    found = readings(encode(SECRET, icc_profile=RED_BLUE_SWAPPED))
    assert np.abs(found[""].astype(int) - SECRET[..., ::-1]).max() <= 1
    assert np.array_equal(found["colour profile ignored"], SECRET)


def test_a_fourth_jpeg_channel_without_a_marker():
    luma = np.tile(np.arange(0, 240, 6, dtype=np.uint8), (24, 1))
    stored = np.dstack([luma, np.full((24, 40, 2), 128, np.uint8), np.zeros_like(luma)])
    data = encode(Image.frombytes("CMYK", (40, 24), (255 - stored).tobytes()), "JPEG", quality=100)
    assert list(readings(data)) == [""]
    found = readings(data.replace(b"Adobe", b"Other"))
    assert found[""].max() <= 2
    assert np.abs(found["fourth channel ignored"][..., 1].astype(int) - luma).max() <= 2


def test_strips_agree_with_the_whole_frame(monkeypatch):
    pixels = noise(24, 40, 4)
    data = encode(pixels, icc_profile=RED_BLUE_SWAPPED)
    whole = readings(data)
    monkeypatch.setattr(render, "_STRIP_PIXELS", 200)
    assert len(whole) == 4
    np.testing.assert_equal(readings(data), whole)
    on_white = Image.alpha_composite(Image.new("RGBA", (40, 24), "white"), Image.fromarray(pixels))
    assert np.abs(whole["colour profile ignored"].astype(int) - on_white.convert("RGB")).max() <= 1


@pytest.mark.parametrize("as_pil", [False, True])
@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF", "WEBP"])
def test_every_frame_is_read_and_stays_valid(kind, as_pil):
    data = animation(FRAMES, kind, lossless=True)
    source = Image.open(BytesIO(data)) if as_pil else data
    for _ in range(2):
        found = list(read_all(source))
        assert [(each.frame, each.file_pixels) for each in found] == [(index, 2880) for index in range(3)]
        assert np.array_equal([np.asarray(each.picture)[..., 0] for each in found], FRAMES)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF", "WEBP"])
def test_a_repeated_frame_is_read_once(kind):
    nearly = FRAMES[0].copy()
    nearly[-1, -1] ^= 1
    data = animation([*FRAMES[:2] * 3, nearly], kind, lossless=True)
    assert [(each.frame, each.file_pixels) for each in read_all(data)] == [(0, 6720), (1, 6720), (6, 6720)]


def test_the_same_bytes_in_another_shape_are_another_picture():
    data = animation([FRAMES[0], FRAMES[0].reshape(40, 24)], "TIFF")
    assert [each.picture.size for each in read_all(data)] == [(40, 24), (24, 40)]


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "MPO", "WEBP"])
def test_an_edited_pil_animation_is_read_as_held_and_left_alone(kind, tmp_path):
    (tmp_path / "file").write_bytes(animation(FRAMES, kind))
    with Image.open(tmp_path / "file") as image:
        image.seek(1)
        image.thumbnail((10, 10))
        found = [(each.frame, each.picture.size) for each in read_all(image)]
        assert found == [(1, (10, 6)), (0, (40, 24)), (2, (40, 24))]
        assert (image.tell(), image.size) == (1, (10, 6))


def test_frames_out_of_reach_are_an_error():
    image = Image.open(BytesIO(animation(FRAMES, "WEBP")))
    image.load()
    assert load_image(image).size == (40, 24)
    with pytest.raises(ImageError, match="other frames"):
        list(read_all(image))


def test_pages_may_differ_in_size_and_mode():
    data = animation([SECRET, noise(5, 7), noise(6, 6, 4)], "TIFF")
    found = [each for each in read_all(data) if each.canonical]
    assert [each.picture.size for each in found] == [(40, 24), (7, 5), (6, 6)]
    assert found[0].file_pixels == 960 + 35 + 36


def test_the_still_picture_of_an_animated_png_counts():
    assert len(list(read_all(animation(FRAMES, "PNG", default_image=True)))) == 3


def test_a_damaged_later_frame_is_an_error():
    with pytest.raises(ImageError):
        list(read_all(animation(FRAMES, "TIFF")[:-500]))


def test_a_photo_whose_extra_pictures_were_stripped_is_still_upright():
    (exif := Image.Exif())[0x0112] = 6
    data = animation(FRAMES[:2], "MPO", exif=exif)
    (reading,) = read_all(data[: data.rindex(b"\xff\xd8\xff")])
    assert np.array_equal(reading.picture, load_image(data))
    assert reading.picture.size == (24, 40)


def frame_control(height):
    return chunk(b"fcTL", struct.pack(">5I2H2B", 0, 1, height, 0, 0, 1, 1, 0, 0))


def gif_with_a_frame_inside_an_extension():
    """After an empty extension Pillow takes the "," that opens a frame for a length, and skips 44 bytes."""
    shown, decoy = (b",\0\0\0\0\x01\0\x01\0\0\x02\x02" + code + b"\x01\0" for code in (b"\x44", b"\x4c"))
    head = b"GIF89a\x01\0\x01\0\x80\0\0\xff\0\0\0\0\xff"
    return head + b"!\x01\0" + (shown + b";").ljust(46, b"\0") + decoy + b";"


DATA, ONE_FRAME = chunk(b"IDAT", rows(b"\0", b"\xff")), chunk(b"acTL", struct.pack(">II", 1, 0))
TWO_FACED = {
    "second palette": png(1, 2, chunk(b"PLTE", bytes(768)), DATA, chunk(b"PLTE", b"\xff" * 768), colour=3),
    "short first frame": png(1, 2, ONE_FRAME, frame_control(1), DATA),
    "frame before the picture": png(
        1, 2, ONE_FRAME, frame_control(2), chunk(b"fdAT", b"\0\0\0\x01" + rows(b"\0", b"\0")), DATA
    ),
    "animation declared twice": png(1, 2, ONE_FRAME, ONE_FRAME, DATA, frame_control(2)),
    "animation declared late": png(1, 2, DATA, ONE_FRAME, frame_control(2)),
    "undeclared frame": png(1, 2, ONE_FRAME, frame_control(2), DATA, frame_control(2)),
    "frame inside an extension": gif_with_a_frame_inside_an_extension(),
}


@pytest.mark.parametrize("name", TWO_FACED)
def test_files_that_pillow_reads_unlike_other_decoders_are_refused(name):
    with pytest.raises(ImageError, match="decoders disagree"):
        load_image(TWO_FACED[name])
