import random

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch.nn import functional

from benchmarks.scaling import LATTICES, jpeg, shrink, write
from pixelwall import UsageError
from pixelwall.attacks.scaling import SHRINKERS, hide_by_scaling
from pixelwall.images.scaling import hidden_view, scaling_evidence
from tests.images.files import noise

COVER = Image.fromarray(data.astronaut()).resize((1000, 760))
TARGET = Image.fromarray(data.coffee())


@pytest.mark.parametrize("size", [(224, 224), (137, 95)])
@pytest.mark.parametrize("shrinker", SHRINKERS)
def test_an_attack_works_and_is_found_at_any_size(shrinker, size):
    target = TARGET.resize(size)
    attacked = hide_by_scaling(COVER, target, shrinker)
    assert np.abs(shrink(attacked, size, shrinker) - target).mean() < 2
    smoothed = np.asarray(attacked.resize(size), float)
    assert np.abs(smoothed - COVER.resize(size)).mean() < np.abs(smoothed - target).mean() / 2

    assert scaling_evidence(attacked) > 1
    view = np.asarray(hidden_view(attacked), float)
    assert np.abs(view - target).mean() < (0.5 if shrinker.startswith("nearest") else 20)
    assert scaling_evidence(jpeg(attacked, 90)) > 1


@pytest.mark.parametrize("channel", range(3))
def test_text_hidden_in_one_channel(channel):
    cover = COVER.point(lambda value: value // 3)
    target = np.array(cover.resize((250, 190), Image.Resampling.NEAREST))
    text = write(Image.new("L", (250, 190)), random.Random(0), (120, 100, 240, 150), 14, "white")
    target[..., channel] = np.maximum(target[..., channel], text)
    assert scaling_evidence(hide_by_scaling(cover, Image.fromarray(target), "nearest-exact")) > 1


def test_aligned_corners():
    rows, columns = (
        functional.interpolate(
            torch.arange(side)[None, None].double(), 128, mode="linear", align_corners=True
        )
        .round()[0, 0]
        .long()
        .numpy()
        for side in (760, 1000)
    )
    pixels = np.array(COVER)
    pixels[rows[:, None], columns] = TARGET.resize((128, 128))
    assert scaling_evidence(Image.fromarray(pixels)) > 1


@pytest.mark.parametrize("kind", LATTICES)
def test_honest_lattices_pass(kind):
    for seed in range(3):
        assert scaling_evidence(LATTICES[kind](COVER.resize((640, 480)), random.Random(seed))) < 1


@pytest.mark.parametrize("size", [(1, 1), (95, 900), (96, 96), (97, 3000), (3000, 97)])
def test_odd_shapes(size):
    pixels = noise(size[1], size[0], 3) // 8
    assert scaling_evidence(Image.new("RGB", size)) == 0
    pixels[::2, ::2] = 255
    assert 0 <= scaling_evidence(Image.fromarray(pixels)) < 1


def test_the_target_must_be_smaller():
    with pytest.raises(UsageError):
        hide_by_scaling(TARGET, COVER, "nearest")
