import json
from contextlib import closing
from itertools import count

import pytest

from pixelwall import UsageError
from pixelwall.bulk import scanning
from pixelwall.bulk.journal import Journal
from pixelwall.bulk.results_file import scan_to_file
from pixelwall.bulk.scanning import scan_jobs, scan_paths
from tests.bulk.shards import picture, tar


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    files = {
        "a\udcff.png": picture(0),
        "b.png": b"broken",
        "c.txt": b"text",
        "d.tar": tar([("x.png", picture(1)), ("x.png", picture(2)), ("\udcfe.png", b"")]),
        "e.png": picture(3),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def run(firewall, data, out, stop_after=None, fingerprint="one"):
    """The paths that were scanned, in a run that is interrupted after so many results."""
    scanned, steps = [], count(1)

    def watch(result, _):
        scanned.extend([result.path] * (result.verdict is not None))
        if next(steps) == stop_after:
            raise KeyboardInterrupt

    try:
        scan_to_file(
            [data], out, lambda jobs: scan_jobs(jobs, firewall), fingerprint=fingerprint, on_progress=watch
        )
    except KeyboardInterrupt:
        assert not out.exists()
    return [path.removeprefix(f"{data}/") for path in scanned]


def rows(out):
    return [json.loads(line) for line in out.read_text().splitlines()]


def plain(firewall, data):
    found = scan_paths([data], firewall)
    return [pytest.approx({"path": path} | verdict.as_dict(), abs=0.1) for path, verdict in found]


def test_results_pair_up_with_their_images(firewall, data, monkeypatch):
    monkeypatch.setattr(scanning, "_RUN_LENGTH", 2)
    found = list(scan_paths([data], firewall))
    assert [verdict.verdict == "error" for _, verdict in found] == [False, True, False, False, True, False]
    scores = [verdict.score for _, verdict in found if verdict.score is not None]
    assert scores == pytest.approx([firewall.scan(picture(number)).score for number in range(4)], abs=0.1)


@pytest.mark.parametrize("stop_after", range(1, 9))
def test_a_scan_stopped_anywhere_loses_and_doubles_nothing(firewall, data, stop_after):
    expected = plain(firewall, data)
    first, second = (
        run(firewall, data, data / "out.jsonl", stop_after),
        run(firewall, data, data / "out.jsonl"),
    )
    assert rows(data / "out.jsonl") == expected
    assert len(first + second) == 6 + (stop_after >= 2)  # Only the unreadable file is tried again.
    assert [path.name for path in data.glob("out*")] == ["out.jsonl"]


def test_files_changed_between_runs(firewall, data, tmp_path):
    run(firewall, data, out := tmp_path / "out.jsonl", stop_after=8)
    (data / "a\udcff.png").unlink()
    (data / "b.png").write_bytes(picture(4))
    (data / "d.tar").write_bytes(tar([("y.png", picture(5))]))
    (data / "0.png").write_bytes(picture(6))
    assert run(firewall, data, out) == ["0.png", "b.png", "d.tar::y.png"]
    assert rows(out) == plain(firewall, data)


def test_parquet_results(firewall, data, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    run(firewall, data, out := tmp_path / "out.parquet")
    run(firewall, data, tmp_path / "out.jsonl")
    escaped = [
        row | {"path": row["path"].encode(errors="backslashreplace").decode()}
        for row in rows(tmp_path / "out.jsonl")
    ]
    assert parquet.read_table(out).to_pylist() == escaped


def test_what_would_mix_or_destroy_results_is_refused(firewall, data, tmp_path):
    run(firewall, data, out := tmp_path / "out.jsonl", stop_after=1)
    with pytest.raises(UsageError, match="another detector"):
        run(firewall, data, out, fingerprint="two")
    with (
        closing(Journal(tmp_path / "new.jsonl.progress", "")),
        pytest.raises(UsageError, match="another scan"),
    ):
        run(firewall, data, tmp_path / "new.jsonl")
    run(firewall, data, out)
    with pytest.raises(UsageError, match="exists"):
        run(firewall, data, out)
    with pytest.raises(UsageError, match="must end in"):
        run(firewall, data, tmp_path / "out.csv")


def test_only_the_progress_file_itself_is_left_out(firewall, tmp_path):
    (tmp_path / "out.jsonl.progress.png").write_bytes(picture(0))
    outcomes = scan_to_file(
        [tmp_path], tmp_path / "out.jsonl", lambda jobs: scan_jobs(jobs, firewall), fingerprint="one"
    )
    assert outcomes == {"clean": 1}
