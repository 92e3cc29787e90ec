import pytest
from typer.testing import CliRunner

from pixelwall import Firewall, UsageError
from pixelwall.cli.app import build_app
from pixelwall.detectors.detector import Detector
from tests.bulk.shards import picture


def calibrate(folder, pictures, fpr):
    (folder / "clean").mkdir(exist_ok=True)
    for number, data in enumerate(pictures):
        (folder / f"clean/{number}.png").write_bytes(data)
    arguments = ["calibrate", str(folder / "clean"), "--fpr", fpr, "--out", str(folder / "out")]
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False)


def test_the_saved_threshold_comes_from_the_readable_distinct_images(tmp_path):
    pictures = [picture(7 * number) for number in range(9)]
    result = calibrate(tmp_path, [*pictures, pictures[0], b"broken"], "0.2")
    assert "from 9 clean images" in result.stdout and "95% interval 2.81% to 48.25%" in result.stdout
    assert "1 exact copies" in result.stderr and "10.png" in result.stderr
    firewall = Firewall.load(tmp_path / "out")
    margins = sorted(verdict.score - verdict.threshold for verdict in firewall.scan_many(pictures))
    assert margins[-2] == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(
    ("pictures", "fpr", "message"),
    [
        ([picture(0)] * 100, "0.01", "at least 99 clean images, and there are 1;"),
        ([picture(0), b"broken", b"also broken"], "0.25", "at least 3 clean images, and there are 1;"),
        ([], "5", "between 0 and 1"),
    ],
)
def test_too_little_evidence_is_refused_and_nothing_is_saved(tmp_path, pictures, fpr, message):
    with pytest.raises(UsageError, match=message):
        calibrate(tmp_path, pictures, fpr)
    assert not (tmp_path / "out").exists()


def test_only_the_same_detector_is_replaced(tmp_path):
    for fpr in ("0.5", "0.6"):
        assert calibrate(tmp_path, [picture(0)], fpr).exit_code == 0
    fitted = Detector.load()
    next(fitted.parts[0].parameters()).zero_()
    fitted.save(tmp_path / "out")
    with pytest.raises(UsageError, match="holds another detector"):
        calibrate(tmp_path, [picture(0)], "0.5")
    assert Detector.load(tmp_path / "out").fingerprint == fitted.fingerprint
