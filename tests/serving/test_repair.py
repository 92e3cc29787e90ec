"""The repair action, and purifying all traffic."""

import pytest

from pixelwall import UsageError, load_image
from tests.serving.servers import saved
from tests.serving.shapes import chat_with, files_in, pictures_in


def outcomes(proxy):
    return [image["outcome"] for line in proxy.audit() for image in line["images"]]


def test_only_the_flagged_image_is_repaired(start, firewall, engine, upstream, clean, attacked):
    proxy = start(action="repair")
    assert proxy.post(chat_with(clean, attacked)).status_code == 200
    untouched, repaired = pictures_in(upstream.received[0].body)
    assert untouched.tobytes() == load_image(clean).tobytes()
    assert repaired.tobytes() != load_image(attacked).tobytes()
    assert repaired.tobytes() in {picture.tobytes() for batch in engine.batches for picture in batch}
    assert firewall.scan(repaired).allowed
    assert outcomes(proxy) == ["passed", "repaired"]


def test_an_image_that_is_still_flagged_is_blocked(start, upstream, attacked, monkeypatch):
    monkeypatch.setattr("pixelwall.firewall.repairer.Repairer._attempt", lambda self, picture, *_: picture)
    assert start(action="repair").post(chat_with(attacked)).status_code == 400
    assert not upstream.received


def test_purifying_alters_clean_images_and_still_blocks_flagged_ones(start, upstream, clean, attacked):
    proxy = start(purify=True, repair_method="blur")
    assert [proxy.post(chat_with(file)).status_code for file in (clean, attacked)] == [200, 400]
    assert pictures_in(upstream.received[0].body)[0].tobytes() != load_image(clean).tobytes()
    assert outcomes(proxy) == ["purified", "blocked"]


def test_a_repair_that_goes_as_jpeg_is_scanned_as_sent(start, engine, upstream, clean):
    proxy = start(purify=True, repair_method="blur", upstream_image_mb=0.02)
    assert proxy.post(chat_with(saved(load_image(clean), "JPEG"))).status_code == 200
    [file] = files_in(upstream.received[0].body)
    assert file.startswith(b"\xff\xd8")
    assert load_image(file).tobytes() == engine.batches[-1][0].tobytes()


def test_an_unknown_method_is_refused_at_the_start(start):
    with pytest.raises(UsageError, match="choose from"):
        start(action="repair", repair_method="magic")
