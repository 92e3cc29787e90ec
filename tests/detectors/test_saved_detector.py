import json
import shutil
from pathlib import Path

import pytest
import torch

from pixelwall import DetectorError, Firewall
from pixelwall.detectors.detector import SHIPPED, Detector
from pixelwall.detectors.record import Probe
from pixelwall.store import bundle


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SHIPPED, tmp_path / "detector"))


def edit(folder, change):
    index = json.loads((folder / "detector.json").read_text())
    change(index)
    (folder / "detector.json").write_text(json.dumps(index))


def test_the_shipped_folder_is_under_ten_megabytes():
    assert 1e6 < sum(file.stat().st_size for file in SHIPPED.iterdir()) < 10e6


def test_saving_and_loading_changes_nothing(tmp_path):
    detector = Detector.load()
    detector.save(tmp_path / "copy")
    again = Detector.load(tmp_path / "copy")
    assert again.record == detector.record
    assert again.fingerprint == detector.fingerprint
    for part, same in zip(detector.parts, again.parts, strict=True):
        torch.testing.assert_close(same.state_dict(), part.state_dict(), rtol=0, atol=0)


def test_the_fingerprint_follows_the_threshold_and_the_weights():
    detector, changed = Detector.load(), Detector.load()
    next(changed.parts[0].parameters())[0, 0] += 1
    stricter = detector.with_record(
        calibration=detector.record.calibration.model_copy(update={"threshold": -3})
    )
    assert len({detector.fingerprint, changed.fingerprint, stricter.fingerprint}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(version=2), "newer Pixelwall"),
        (lambda index: index.update(format="other"), "not a Pixelwall detector"),
        (lambda index: index.update(weights="../elsewhere.safetensors"), "missing"),
        (lambda index: index.pop("calibration"), "calibration"),
        (lambda index: index["calibration"].update(threshold=float("nan")), "threshold"),
        (lambda index: index["parts"][0].update(type="os"), "unknown type 'os'"),
        (lambda index: index["parts"][0]["config"].update(rows=7), "do not fit"),
        (lambda index: index["parts"][1]["config"].update(strides=[2]), "do not fit"),
        (lambda index: index["preprocessing"].update(searches=[]), "searches"),
        (lambda index: index["preprocessing"]["searches"][0].update(kind="other"), "different kinds"),
    ],
)
def test_a_damaged_index_is_refused_with_the_reason(folder, change, message):
    edit(folder, change)
    with pytest.raises(DetectorError, match=message):
        Firewall.load(folder)


def test_damaged_files_are_refused(folder, tmp_path):
    weights = next(folder.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(DetectorError, match="checksum"):
        Detector.load(folder)
    (folder / "detector.json").write_text('{"format": "pixel')
    with pytest.raises(DetectorError, match="corrupt"):
        Detector.load(folder)
    for path, why in [(tmp_path / "absent", "does not exist"), (weights, "is a file"), (tmp_path, "has no")]:
        with pytest.raises(DetectorError, match=f"not a detector folder: it {why}"):
            Detector.load(path)


def test_a_write_killed_between_its_two_files_leaves_the_old_detector(folder, monkeypatch):
    old, new = Detector.load(folder), Detector.load(folder)
    next(new.parts[0].parameters()).zero_()
    write = bundle.write_atomic

    def die_on_the_index(path, data):
        if path.name == "detector.json":
            raise KeyboardInterrupt
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bundle, "write_atomic", die_on_the_index)
        new.save(folder)
    assert Detector.load(folder).fingerprint == old.fingerprint

    (folder / "notes.txt").write_text("mine")
    new.save(folder)
    assert Detector.load(folder).fingerprint == new.fingerprint
    assert len(list(folder.glob("*.safetensors"))) == 1
    assert (folder / "notes.txt").read_text() == "mine"


def test_the_probe_catches_a_changed_model():
    detector = Detector.load()
    without_adapter = Detector(
        detector.record, [part for part in detector.parts if part.type_name != "adapter"]
    )
    with pytest.raises(DetectorError, match="probe"):
        Firewall.load(without_adapter)
    with pytest.raises(DetectorError, match="probe"):
        Firewall.load(detector.with_record(probe=Probe(score=-9, tolerance=0.4)))


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_folder_of_a_release_without_a_referee_takes_a_secret_and_scores_as_it_did(
    release, tmp_path, clean_examples, attacked_examples
):
    folder = shutil.copytree(Path(__file__).parent / "released" / "0.3.0", tmp_path / "detector")
    if release == "0.2.0":
        edit(folder, lambda index: index["preprocessing"].pop("keyed_gap"))
    firewall = Firewall.load(folder, dtype=torch.float32).keyed("a secret of some length")
    assert [v.score for v in firewall.scan_many(clean_examples + attacked_examples)] == pytest.approx(
        [-3.32, -3.18, -5.3, -4.44, 4.55, 5.29, 5.34, 4.91], abs=0.1
    )


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_a_folder_of_the_first_release_opens_whole_and_scores_as_it_did(
    dtype, clean_examples, attacked_examples
):
    firewall = Firewall.load(Path(__file__).parent / "released" / "0.1.0", dtype=dtype)
    verdicts = list(firewall.scan_many(clean_examples + attacked_examples))
    assert [v.score for v in verdicts] == pytest.approx(
        [-5.02, -3.17, -6.42, -6.32, 4.53, 5.28, 5.34, 4.92], abs=0.5
    )
    assert [v.allowed for v in verdicts] == [True] * 4 + [False] * 4
    assert not firewall.takes_secret
