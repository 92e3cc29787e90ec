import io
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from skimage import data as samples
from torchvision.transforms.functional import to_tensor

from pixelwall import DetectorError, Firewall, ImageError, ImageTooLargeError, UsageError, load_image
from pixelwall.attacks.scaling import hide_by_scaling
from pixelwall.detectors.screen import Int8Screen
from pixelwall.firewall.sweep import outliers, peaks
from pixelwall.images.limits import Limits

PRECISION = 0.4
"""How far a score may move with the batch or the number format."""


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def clean(clean_examples):
    return load_image(clean_examples[2])


@pytest.fixture(scope="module")
def attacked(attacked_examples):
    return load_image(attacked_examples[2])


def test_the_examples_get_the_right_verdicts(firewall, clean_examples, attacked_examples):
    assert [v.verdict for v in firewall.scan_many(clean_examples)] == ["clean"] * 4
    assert [v.kind for v in firewall.scan_many(attacked_examples)] == ["perturbation"] * 4


def test_every_form_of_an_image_scores_alike(firewall, attacked_examples, attacked):
    path = attacked_examples[2]
    forms = [path, str(path), path.read_bytes(), attacked, np.asarray(attacked), to_tensor(attacked)]
    assert len({firewall.scan(form).score for form in forms}) == 1


def test_a_verdict_has_no_truth_value(firewall, clean):
    verdict = firewall.scan(clean)
    assert verdict.allowed
    with pytest.raises(TypeError, match="allowed"):
        bool(verdict)


@pytest.mark.parametrize(
    "change",
    [
        lambda picture: encoded(picture, "JPEG", quality=75),
        lambda picture: picture.resize((448, 448), Image.Resampling.BICUBIC),
        lambda picture: picture.resize((900, 500), Image.Resampling.BILINEAR),
        lambda picture: picture.crop((30, 10, 180, 130)),
    ],
)
def test_an_attack_is_still_found_after_ordinary_handling(firewall, clean, attacked, change):
    assert firewall.scan(change(clean)).allowed
    assert firewall.scan(change(attacked)).verdict == "adversarial"


@pytest.mark.parametrize(
    ("size", "place"), [((1400, 1300), (1176, 1076)), ((4000, 230), (2901, 3)), ((700, 1100), (0, 405))]
)
def test_a_region_anywhere_counts_and_is_located(firewall, clean, attacked, size, place):
    scene = Image.fromarray(samples.rocket()).resize(size)
    scene.paste(clean, place)
    assert firewall.scan(scene).allowed
    scene.paste(attacked, place)
    verdict, _, heat = firewall.explain(scene)
    assert verdict.threshold > firewall.scan(attacked).threshold
    row, column = divmod(int(heat.argmax()), heat.shape[1])
    left, top, right, bottom = verdict.region
    for x, y in [((left + right) / 2, (top + bottom) / 2), (16 * column + 8, 16 * row + 8)]:
        assert place[0] <= x <= place[0] + 224 and place[1] <= y <= place[1] + 224


@pytest.mark.parametrize("size", [(1, 1), (1, 20_000), (20_000, 33), (31, 500), (225, 223)])
def test_odd_shapes_are_scanned_and_explained(firewall, size):
    verdict, _, heat = firewall.explain(Image.new("RGB", size, "teal"))
    assert verdict.allowed
    assert heat.shape == (-(-size[1] // 16), -(-size[0] // 16))


def test_a_lone_spot_outranks_a_wide_field_that_scores_higher(firewall):
    votes = torch.full((1, 3, 120, 160), -9.0)
    votes[0, 0, :, :80] = 2
    votes[0, 0, 50:64, 120:134] = 1
    assert all(peak.x < 80 * 16 for peak in peaks(firewall.engine.net, votes, 12))
    _, x, y = next(outliers(firewall.engine.net, votes, 1))
    assert (x, y) == pytest.approx((127 * 16, 57 * 16), abs=16)


@pytest.mark.parametrize("seed", range(6))
def test_a_region_lies_inside_a_picture_smaller_than_a_window(firewall, seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(40, 200, 2).tolist()
    pixels = np.full((height, width, 3), 128, np.uint8)
    pixels[-30:, -30:] = rng.integers(0, 256, (30, 30, 3))
    left, top, right, bottom = firewall.engine.measure([Image.fromarray(pixels)])[0].region
    assert 0 <= left < right <= width and 0 <= top < bottom <= height


def test_a_later_frame_counts(firewall, clean, attacked):
    verdict = firewall.scan(
        encoded(
            clean,
            "TIFF",
            save_all=True,
            append_images=[picture.copy() for picture in [clean] * 17 + [attacked, clean]],
        )
    )
    assert "in frame 19" in verdict.reason


def test_colour_under_transparency_counts_and_a_logo_passes(firewall, attacked):
    hidden = attacked.copy()
    hidden.putalpha(0)
    assert "transparency" in firewall.scan(encoded(hidden)).reason
    logo = Image.new("RGBA", (800, 800))
    ImageDraw.Draw(logo).regular_polygon((400, 400, 300), 5, fill="crimson")
    assert firewall.scan(encoded(logo.resize((300, 300)))).allowed
    assert firewall.scan(samples.logo()).allowed


def test_full_strength_noise_is_named(firewall):
    assert firewall.scan(np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)).kind == "noise"


def test_a_scaling_attack_is_named(firewall, clean):
    cover = Image.fromarray(samples.retina())
    verdict = firewall.scan(hide_by_scaling(cover, clean, "nearest"))
    assert verdict.kind == "scaling"
    assert verdict.score > verdict.threshold


def test_bad_input_raises_alone_and_is_an_error_among_many(firewall, clean, attacked, tmp_path):
    whole = encoded(clean, "TIFF", save_all=True, append_images=[clean.copy()])
    bad = [b"", whole[:-9000], tmp_path / "absent.png", np.zeros((8, 8, 3)), None]
    for source in bad:
        with pytest.raises(ImageError):
            firewall.scan(source)
    verdicts = list(firewall.scan_many([attacked, *bad, encoded(clean)]))
    assert [v.verdict for v in verdicts] == ["adversarial"] + ["error"] * 5 + ["clean"]
    assert all(v.reason and not v.allowed for v in verdicts[:-1])


def test_limits_hold(firewall, clean):
    with pytest.raises(ImageTooLargeError):
        firewall.scan(encoded(clean), limits=Limits(pixels=1000))
    assert "too large" in next(firewall.scan_many([encoded(clean)], limits=Limits(pixels=1000))).reason


def test_one_image_is_not_taken_for_many(firewall, clean):
    for one in ["photo.png", b"bytes", np.asarray(clean), to_tensor(clean)]:
        with pytest.raises(UsageError):
            firewall.scan_many(one)


def test_scan_many_is_lazy_and_copes_with_a_refilled_buffer(firewall, clean, attacked):
    def refilled():
        buffer = np.empty((224, 224, 3), np.uint8)
        for picture in itertools.cycle([clean, attacked]):
            buffer[:] = picture
            yield buffer

    verdicts = itertools.islice(firewall.scan_many(refilled()), 4)
    assert [v.allowed for v in verdicts] == [True, False, True, False]


def test_scan_many_copes_with_a_refilled_path(firewall, clean, attacked, tmp_path):
    path, files = tmp_path / "upload.png", [encoded(attacked), encoded(clean)] * 4

    def refilled():
        for data in files:
            path.write_bytes(data)
            yield path

    assert [v.verdict for v in firewall.scan_many(refilled())] == ["adversarial", "clean"] * 4


def test_the_fast_paths_agree_with_plain_float32(firewall, clean_examples, attacked_examples):
    faint = Image.blend(load_image(clean_examples[2]), load_image(attacked_examples[2]), 0.13)
    pictures = [*map(load_image, clean_examples[:2] + attacked_examples[:2]), faint]
    plain = Firewall.load(device="cpu", dtype=torch.float32)
    firewall = Firewall(firewall.detector, firewall.engine.thorough())
    expected = [plain.scan(picture).score for picture in pictures]
    low, high = plain.engine.settings.doubt
    assert low < expected[-1] < high, "one picture must get the second look"
    # The referee rounds too, so the doubtful picture adds up two errors.
    alike = [pytest.approx(s, abs=n * PRECISION) for s, n in zip(expected, (1, 1, 1, 1, 2), strict=True)]
    tensor = torch.stack([to_tensor(picture) for picture in pictures])
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(firewall.scan, pictures))
    for verdicts in (firewall.scan_many(map(encoded, pictures)), firewall.scan_many(tensor), threaded):
        assert [v.score for v in verdicts] == alike
    margins = firewall.soft_margin(tensor.requires_grad_())
    assert (margins + threaded[0].threshold).tolist() == alike
    assert torch.autograd.grad(margins.sum(), tensor)[0].flatten(1).any(1).all()


def test_one_bad_row_of_a_tensor_is_an_error(firewall, clean):
    tensor = to_tensor(clean).repeat(3, 1, 1, 1)
    tensor[1, 0, 0, 0] = torch.nan
    assert [v.verdict for v in firewall.scan_many(tensor)] == ["clean", "error", "clean"]


@pytest.mark.parametrize("part", ["rows", "screen"])
def test_a_broken_model_never_reads_as_clean(attacked, part):
    broken = Firewall.load(device="cpu", dtype=torch.float32)
    broken.engine = broken.engine.quickened(0)
    layer = broken.engine.net.rows if part == "rows" else broken.engine._differentiable.screen.head
    next(layer.parameters()).fill_(torch.nan)
    if part == "screen":  # It clears nothing, so the backbone decides.
        assert not broken.scan(attacked).allowed
    else:
        with pytest.raises(DetectorError, match="not a number"):
            broken.scan(attacked.resize((300, 300)))


def test_integers_that_disagree_with_floating_point_are_not_used(attacked, monkeypatch):
    monkeypatch.setattr(Int8Screen, "__call__", lambda _, levels: torch.full((len(levels), 3, 14, 14), -20.0))
    assert not Firewall.load(device="cpu").scan(attacked).allowed


def test_the_screen_clears_plainly_clean_pictures_unless_the_threshold_is_low(
    clean_examples, attacked_examples
):
    quick = Firewall.load(device="cpu")
    thorough = Firewall(quick.detector, quick.engine.thorough())
    paths = clean_examples + attacked_examples
    pairs = [(quick.scan(path), thorough.scan(path)) for path in paths]
    assert all(ours.verdict == full.verdict for ours, full in pairs)
    cleared = [ours.score for ours, full in pairs if ours != full]
    assert cleared and max(cleared) < quick.engine.settings.clear_below
    low = quick.detector.record.calibration.model_copy(update={"threshold": -5.0})
    strict = Firewall.load(quick.detector.with_record(calibration=low), device="cpu")
    assert [strict.scan(path).score for path in paths] == [full.score for _, full in pairs]


def test_a_patch_is_named_and_located_and_an_inset_passes(firewall, clean):
    patch = Image.open(Path(__file__).with_name("patch.png"))
    for item, kind in ((patch, "patch"), (Image.fromarray(samples.astronaut()).resize(patch.size), None)):
        scene = clean.copy()
        scene.paste(item, (140, 30))
        assert (verdict := firewall.scan(scene)).kind == kind
        if kind:
            assert verdict.region == pytest.approx((144, 34, 186, 76), abs=14)


def test_calibration_leaves_the_promised_number_above(firewall):
    photo = Image.fromarray(samples.astronaut())
    crops = [photo.crop((14 * n, 9 * n, 14 * n + 224, 9 * n + 224)) for n in range(19)]
    detector = firewall.calibrated(crops, 0.1)
    assert sum(not v.allowed for v in Firewall(detector, firewall.engine).scan_many(crops)) == 1
    with pytest.raises(UsageError, match="at least 99"):
        firewall.calibrated(crops[:2], 0.01)


def test_no_model_and_no_network_gets_one_line(clean_examples, tmp_path):
    offline = os.environ | {"HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pixelwall", "scan", str(clean_examples[0])]
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert "huggingface.co" in result.stderr
