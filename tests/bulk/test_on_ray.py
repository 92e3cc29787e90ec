import psutil
import pytest

from pixelwall.bulk.on_ray import scan_on_ray
from pixelwall.bulk.scanning import Job, scan_paths
from pixelwall.images.walk import walk
from tests.bulk.shards import picture, tar

pytest.importorskip("ray.data")


def test_a_killed_worker_changes_no_verdict(firewall, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(40):
        (tmp_path / f"{number}.png").write_bytes(picture(number))
    (tmp_path / "odd\udcff.png").write_bytes(b"broken")
    (tmp_path / "shard.tar").write_bytes(tar([("a.png", picture(100)), ("b.png", picture(101))]))

    found, workers = [], set()
    for result in scan_on_ray(map(Job, walk(["."])), detector=firewall.detector, workers=1, task_files=2):
        family = psutil.Process().children(recursive=True)
        running = [
            each for each in family if "MapWorker" in " ".join(each.as_dict(["cmdline"])["cmdline"] or [])
        ]
        if not workers:
            assert_keeps_to_this_machine(family)
            running[0].kill()
        workers.update(running)
        if result.verdict is not None:
            found.append((result.path, result.verdict))

    assert len(workers) == 2
    expected = dict(scan_paths(["."], firewall))
    assert sorted(path for path, _ in found) == sorted(expected)
    for path, verdict in found:
        assert verdict.as_dict() == pytest.approx(expected[path].as_dict(), abs=0.1)


def assert_keeps_to_this_machine(processes):
    for process in processes:
        assert "dashboard.py" not in " ".join(process.cmdline())
        listening = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, process.cmdline()
