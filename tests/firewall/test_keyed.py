import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data as samples
from torchvision.transforms.functional import to_tensor

from pixelwall import DetectorError, Firewall, UsageError, load_image
from pixelwall.attacks.loop import ascend, gradient_of
from pixelwall.attacks.region import Region, to_8bit
from pixelwall.firewall.keyed import KeyedLook
from pixelwall.serving.config import Config
from pixelwall.serving.gate import Gate

SECRETS = [f"the secret of deployment {number}" for number in range(8)]


@pytest.fixture(scope="module")
def evading(firewall, attacked_examples):
    """An attacked picture, changed as little as it takes to pass the public scan."""
    attacked = to_tensor(load_image(attacked_examples[2]))[None]
    image = ascend(
        lambda pixels: -gradient_of(firewall.soft_margin, pixels) * (firewall.soft_margin(pixels) > -2.5),
        Region.around(attacked, 2 / 255, None),
        steps=12,
        step_size=0.3 / 255,
    )
    return to_8bit(image)[0]


def test_a_secret_catches_what_was_made_to_pass_without_one(firewall, evading):
    assert firewall.scan(evading).allowed
    verdicts = [firewall.keyed(secret).scan(evading) for secret in SECRETS]
    flagged = [verdict for verdict in verdicts if not verdict.allowed]
    assert len(flagged) >= 6
    assert all("on the keyed look" in verdict.reason for verdict in flagged)
    assert len({verdict.score for verdict in flagged}) > 1


def test_a_score_driven_far_down_gives_itself_away_but_a_small_gap_counts_for_nothing(
    firewall, evading, clean_examples
):
    look, gap = KeyedLook(firewall.engine, SECRETS[0], 2), firewall.engine.settings.keyed_gap
    high, ordinary, driven = (look.measure(load_image(evading), public).score for public in (0, -3, -8))
    assert high == ordinary
    assert driven == pytest.approx(ordinary + 2 + 8 - gap, abs=1)
    clean = load_image(clean_examples[3])
    assert look.measure(clean, -6).score == pytest.approx(look.measure(clean, 0).score, abs=0.5)


def test_the_proxy_is_keyed_by_default(firewall, evading, tmp_path):
    (tmp_path / "secret").write_text(SECRETS[0])
    keyed, plain = (
        Gate.load(Config(secret_file=tmp_path / "secret", **more)) for more in ({}, {"keyed": False})
    )
    assert keyed.firewall.scan(evading) == firewall.keyed(SECRETS[0]).scan(evading) != firewall.scan(evading)
    assert plain.firewall.scan(evading).allowed


def test_a_retry_gets_the_same_verdict_in_any_form_and_company(firewall, evading, clean_examples):
    first = firewall.keyed(SECRETS[0]).scan(evading)
    replica = Firewall(firewall.detector, firewall.engine).keyed(f" {SECRETS[0]}\r\n")
    array = (evading * 255).round().byte().permute(1, 2, 0).numpy()
    assert list(replica.scan_many([clean_examples[0], array]))[1] == first
    assert next(replica.scan_many(evading[None])) == first


def test_other_scores_do_not_depend_on_the_secret(firewall, clean_examples, attacked_examples):
    images = [
        *clean_examples,
        attacked_examples[0],
        Image.fromarray(samples.rocket()),
        Image.new("RGB", (1, 900)),
    ]
    assert list(firewall.keyed(SECRETS[1]).scan_many(images)) == list(firewall.scan_many(images))


def test_a_large_picture_also_gets_a_window_drawn_blindly(firewall):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (900, 1200, 3), np.uint8))
    regions = {KeyedLook(firewall.engine, secret, 0).measure(noise, 0).region for secret in SECRETS[:3]}
    assert len(regions) == 3
    assert all(box.right - box.left == 224 for box in regions)


def test_a_broken_keyed_look_never_reads_as_clean(firewall, clean_examples, monkeypatch):
    monkeypatch.setattr("pixelwall.firewall.keyed.keyed_view", lambda pixels, _: pixels * torch.nan)
    with pytest.raises(DetectorError):
        firewall.keyed(SECRETS[0]).scan(clean_examples[0])


def test_the_fingerprint_tells_secrets_apart_and_a_short_one_is_refused(firewall):
    assert len({firewall.fingerprint, *(firewall.keyed(secret).fingerprint for secret in SECRETS)}) == 9
    with pytest.raises(UsageError, match="under 16"):
        firewall.keyed("hunter2")
