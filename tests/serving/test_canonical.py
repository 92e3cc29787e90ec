"""The model gets the picture that was scanned, in a file that decoders cannot disagree about."""

import base64
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, JpegImagePlugin

from pixelwall import load_image
from pixelwall.serving.config import Config
from pixelwall.serving.encoding import budgets, encode
from tests.serving.servers import saved
from tests.serving.shapes import b64, chat, chat_with, files_in, pictures_in, url_part

WHITE, RED = (255, 255, 255), (200, 10, 10)
TURNS = dict(
    enumerate(
        [
            lambda a: a,
            np.fliplr,
            lambda a: np.rot90(a, 2),
            np.flipud,
            lambda a: a.swapaxes(0, 1),
            lambda a: np.rot90(a, -1),
            lambda a: np.rot90(a, 2).swapaxes(0, 1),
            np.rot90,
        ],
        1,
    )
)


def chunk_names(png):
    at, names = 8, set()
    while at < len(png):
        length, name = struct.unpack_from(">I4s", png, at)
        names.add(name)
        at += length + 12
    return names


def forwarded(proxy, upstream, file):
    assert proxy.post(chat_with(file)).status_code == 200
    body = upstream.received[-1].body
    assert chunk_names(*files_in(body)) == {b"IHDR", b"IDAT", b"IEND"}
    [picture] = pictures_in(body)
    assert picture.mode == "RGB"
    return picture


def flat(mode, colour, format="PNG", **options):
    return saved(Image.new(mode, (32, 32), colour), format, **options)


@pytest.mark.parametrize("orientation", TURNS)
def test_orientation_is_applied(orientation, proxy, upstream, clean):
    stored, exif = load_image(clean).crop((60, 60, 180, 150)), Image.Exif()
    exif[274] = orientation
    picture = forwarded(proxy, upstream, saved(stored, exif=exif))
    assert np.array_equal(picture, TURNS[orientation](np.asarray(stored)))


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SECOND_FRAME = {"save_all": True, "append_images": [Image.new("RGB", (32, 32), "blue")]}
AMBIGUOUS = {
    "alpha": (flat("RGBA", (*RED, 0)), WHITE),
    "RGB tRNS": (flat("RGB", RED, transparency=RED), WHITE),
    "unused tRNS": (flat("RGB", RED, transparency=(1, 2, 3)), RED),
    "grey tRNS": (flat("L", 9, transparency=9), WHITE),
    "palette tRNS": (flat("P", RED, transparency=0), WHITE),
    "16-bit grey": (flat("I;16", 32768), (128, 128, 128)),
    "CMYK": (flat("CMYK", (0, 255, 255, 0), "TIFF"), (255, 0, 0)),
    "profile and trailer": (flat("RGB", RED, icc_profile=SRGB) + b"trailer", RED),
    "APNG": (flat("RGB", RED, **SECOND_FRAME), RED),
    "GIF": (flat("RGB", RED, "GIF", **SECOND_FRAME), RED),
    "WebP": (flat("RGB", RED, "WEBP", lossless=True, **SECOND_FRAME), RED),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_only_bare_pixels_are_forwarded(kind, proxy, upstream):
    file, colour = AMBIGUOUS[kind]
    assert forwarded(proxy, upstream, file).getcolors() == [(32 * 32, colour)]


def test_an_attack_under_transparency_or_in_a_later_frame_is_left_behind(proxy, upstream, clean, attacked):
    hidden = load_image(attacked)
    animation = saved(load_image(clean), save_all=True, append_images=[hidden])
    assert forwarded(proxy, upstream, animation).tobytes() == load_image(clean).tobytes()
    hidden.putalpha(0)
    assert set(forwarded(proxy, upstream, saved(hidden)).tobytes()) == {255}


def test_the_declared_type_is_ignored_and_base64_may_be_bare_or_wrapped(proxy, upstream, clean):
    photo = saved(load_image(clean), "JPEG", quality=95)
    heads = ("", "data:;base64,", "data:text/plain;base64,", "DATA:image/gif;name=a.gif;base64,")
    wrapped = base64.encodebytes(photo).decode().replace("\n", "\r\n")
    assert proxy.post(chat(*(url_part(head + b64(photo)) for head in heads), url_part(wrapped))).is_success
    [received] = upstream.received
    assert received.raw.count(b"data:image/png;base64,") == 5
    assert {picture.tobytes() for picture in pictures_in(received.body)} == {load_image(photo).tobytes()}


def grainy(clean, size, seed=0):
    grain = np.random.default_rng(seed).integers(-3, 4, (size[1], size[0], 1))
    return Image.fromarray((np.asarray(load_image(clean).resize(size)) + grain).clip(0, 255).astype(np.uint8))


def test_a_photo_whose_png_is_too_large_keeps_its_size_and_is_scanned_as_sent(start, engine, upstream, clean):
    photo = saved(grainy(clean, (2400, 1800)), "JPEG", quality=92)
    assert len(b64(photo)) < 5_000_000 < len(b64(saved(load_image(photo), compress_level=1)))
    assert start().post(chat_with(photo)).status_code == 200
    [received], [[scanned]] = upstream.received, engine.batches
    [picture] = pictures_in(received.body)
    assert len(received.raw) < 5_000_000
    assert b"data:image/jpeg;base64," in received.raw
    assert (picture.size, JpegImagePlugin.get_sampling(picture)) == ((2400, 1800), 0)
    assert picture.tobytes() == scanned.tobytes()


def test_many_photos_share_the_limit_on_a_request(start, engine, upstream, clean):
    proxy = start(upstream_body_mb=1)
    photos = [saved(grainy(clean, (480, 360), seed), "JPEG", quality=90) for seed in range(5)]
    assert proxy.post(chat_with(photos[0])).status_code == 200
    assert proxy.post(chat_with(*photos)).status_code == 200
    alone, together = upstream.received
    assert 5 * len(alone.raw) > 1_000_000 > len(together.raw)
    scanned = {picture.tobytes() for batch in engine.batches for picture in batch}
    assert {picture.tobytes() for picture in pictures_in([alone.body, together.body])} == scanned


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1024, 60_000))
@settings(max_examples=40, derandomize=True, deadline=None)
def test_any_picture_fits_any_budget_and_decodes_to_what_is_scanned(width, height, budget):
    picture = Image.fromarray(np.random.default_rng(budget).integers(0, 256, (height, width, 3), np.uint8))
    file = encode(picture, budget)
    assert len(file.data) <= budget
    assert load_image(file.data).tobytes() == file.picture.tobytes()


@given(st.lists(st.integers(1, 3_700_000), min_size=1, max_size=100))
@settings(derandomize=True, deadline=None)
def test_budgets_keep_a_request_under_the_upstreams_limits(sizes):
    allowed = budgets(sizes, sum(sizes) * 4 // 3, Config())
    assert all(size <= budget <= 3_750_000 for size, budget in zip(sizes, allowed, strict=True))
    assert sum(allowed) * 4 // 3 <= max(32_000_001, (sum(sizes) + len(sizes) * 2**16) * 4 // 3)
