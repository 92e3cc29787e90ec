"""`protect` with the actions `repair` and `log`, on every family."""

from functools import cache

import pytest
import torch
from PIL import ImageOps

from pixelwall import AdversarialImageError, DetectorError, UsageError, protect
from pixelwall.detectors.detector import Detector
from pixelwall.fitting.eigenshield import fit_eigenshield
from pixelwall.models.editing import edited_tokens, with_edited_views
from pixelwall.repair.filters import Blur
from pixelwall.repair.methods import load_repair
from pixelwall.spectral.rbns import RbnsConfig
from tests.firewall.test_protect import WIDE, detector_for, hooks_of, run
from tests.models.tiny import VLMS, noisy, smooth, tiny

MIXED = [smooth(0, WIDE), noisy(0), smooth(0)]


class Untouched:
    differentiable = True

    def __call__(self, pixels):
        return pixels


@pytest.mark.parametrize("name", ["timm", "idefics3", "qwen2.5-vl", "llava"])
def test_views_are_edited_as_the_picture_would_have_been(name):
    adapter = tiny(name)
    inputs = adapter.inputs(MIXED)
    kept = inputs["pixel_values"].clone()
    edited = with_edited_views(adapter.family, adapter.preprocessing, inputs, {1}, ImageOps.invert)
    wanted = adapter.inputs([MIXED[0], ImageOps.invert(MIXED[1]), MIXED[2]])
    torch.testing.assert_close(edited["pixel_values"], wanted["pixel_values"], atol=0.04, rtol=0)
    assert torch.equal(inputs["pixel_values"], kept)
    seen = []
    one = adapter.inputs(MIXED[:1])
    with_edited_views(adapter.family, adapter.preprocessing, one, {0}, lambda view: seen.append(view) or view)
    assert seen[0].size[::-1] == adapter.family.view_pixels(one).shape[2:]


@pytest.mark.parametrize("name", ["vit", "idefics3", "qwen2.5-vl", "blip-2"])
def test_only_flagged_rows_are_repaired_and_a_failed_repair_still_blocks(name):
    adapter, detector = tiny(name), detector_for(name)
    before, plain = hooks_of(adapter.model), run(adapter, MIXED).movedim(int(name in VLMS), 0)
    with protect(adapter.model, detector, action="repair", method=Blur(2)) as guard:
        repaired = run(adapter, MIXED).movedim(int(name in VLMS), 0)
        assert guard.repaired == (1,)
        run(adapter, MIXED[::2])
        assert guard.repaired == ()
    assert torch.equal(repaired[::2], plain[::2])
    assert (repaired[1] - plain[2]).norm() < (plain[1] - plain[2]).norm()
    with (
        protect(adapter.model, detector, action="repair", method=Untouched()),
        pytest.raises(AdversarialImageError) as caught,
    ):
        run(adapter, MIXED)
    assert caught.value.indices == (1,)
    assert hooks_of(adapter.model) == before


def test_purification_alters_clean_rows_and_still_checks_the_preprocessing():
    adapter = tiny("vit")
    plain = run(adapter, MIXED[:1])
    with protect(adapter.model, detector_for("vit"), action="repair", method="blur", purify=True) as guard:
        assert not torch.equal(run(adapter, MIXED[:1]), plain)
        assert guard.repaired == (0,)
        with pytest.raises(DetectorError, match="image_mean"):
            adapter.model(255 * adapter.inputs(MIXED)["pixel_values"])


def test_a_streamer_hears_the_prompt_once():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.numel())

        def end(self):
            self.append("end")

    adapter, plain, guarded = tiny("llava"), Streamer(), Streamer()
    run(adapter, [noisy(0)], streamer=plain, min_new_tokens=3)
    with protect(adapter.model, detector_for("llava"), action="repair", method=Blur(2)) as guard:
        run(adapter, [noisy(0)], streamer=guarded, min_new_tokens=3)
    assert guard.repaired == (0,)
    assert guarded == plain


@cache
def shielded(name):
    detector = detector_for(name)
    shields = fit_eigenshield(tiny(name), map(smooth, range(20)), RbnsConfig(steps=3))
    return Detector(detector.record, [*detector.parts, *shields])


@pytest.mark.parametrize("name", ["llava", "idefics3", "qwen2.5-vl"])
def test_a_saved_token_shield_projects_flagged_rows_under_beam_search(name, tmp_path):
    adapter = tiny(name)
    shielded(name).save(tmp_path)
    plain = run(adapter, MIXED, num_beams=2)[0]
    with edited_tokens(adapter.family, shielded(name).parts[-1]):
        all_projected = run(adapter, MIXED, num_beams=2)[0]
    with protect(adapter.model, tmp_path, action="repair", method="eigenshield-tokens"):
        repaired = run(adapter, MIXED, num_beams=2)[0]
    assert (repaired != plain).any(1).tolist() == [False, False, True, True, False, False]
    torch.testing.assert_close(repaired[2:4], all_projected[2:4])
    assert load_repair("eigenshield", Detector.load(tmp_path)).shield.config.samples == "patches"


def test_log_lets_the_call_through(caplog):
    adapter = tiny("vit")
    plain = run(adapter, MIXED)
    with protect(adapter.model, detector_for("vit"), action="log"):
        assert torch.equal(run(adapter, MIXED), plain)
    assert "batch rows [1]" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": "fix"}, "no action"),
        ({"purify": True}, "need action='repair'"),
        ({"action": "repair", "method": "magic"}, "choose from"),
        ({"action": "repair", "method": "eigenshield-tokens"}, "fit --method eigenshield"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        protect(tiny("vit").model, detector_for("vit"), **options)
