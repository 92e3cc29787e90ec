import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from pixelwall import Firewall, UsageError, load_image
from pixelwall.attacks.scaling import hide_by_scaling
from pixelwall.cli.app import build_app
from tests.bulk.shards import picture, tar
from tests.images.files import animation, encode


@pytest.fixture(autouse=True)
def in_a_folder_with_the_model_loaded(tmp_path, monkeypatch, firewall):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Firewall, "load", lambda *_, **__: firewall)


def scan(*arguments):
    return CliRunner().invoke(build_app(), ["scan", *map(str, arguments)], catch_exceptions=False)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_exit_codes_and_json_lines(attacked_examples):
    Path("notes.txt").write_text("text")
    assert (scan(".").exit_code, scan(".").stdout) == (2, "")
    Path("a.png").write_bytes(picture(0))
    assert scan(".").exit_code == 0
    assert scan(".", "absent.png").exit_code == 2
    Path("b.png").touch()
    assert scan(".").exit_code == 2
    shutil.copy(attacked_examples[0], "c.png")
    result = scan(".", "--json")
    assert result.exit_code == 1
    rows = lines(result.stdout)
    assert [list(row) for row in rows] == [["path", "verdict", "score", "threshold", "kind", "reason"]] * 3
    assert [row["verdict"] for row in rows] == ["clean", "error", "adversarial"]
    assert "1 clean, 1 adversarial, 1 error, 1 skipped" in result.stderr


def test_file_names_stay_text():
    name = "[red]a\n\x1b[2J\udcff.png"
    Path(name).write_bytes(picture(0))
    header, row = scan(name).stdout.splitlines()
    assert row.index("[red]a\\n\\x1b[2J\\udcff.png") == header.index("PATH")
    assert lines(scan(name, "--json").stdout)[0]["path"] == name


def test_an_attack_is_found_wherever_a_file_can_hide_it(attacked_examples):
    attacked = np.asarray(load_image(attacked_examples[0]))
    Path("a.png").write_bytes(encode(np.dstack([attacked, np.zeros(attacked.shape[:2], np.uint8)])))
    Path("b.tiff").write_bytes(animation([np.zeros_like(attacked), attacked], "TIFF"))
    Path("c.tar").write_bytes(tar([("inner.png", encode(attacked))]))
    under, page, member = lines(scan(".", "--json").stdout)
    assert "colour under transparency" in under["reason"] and "frame 2" in page["reason"]
    assert (member["path"], member["verdict"]) == ("./c.tar::inner.png", "adversarial")


def test_heat_maps_show_where_and_spare_the_inputs(attacked_examples):
    page = Image.new("RGB", (700, 400), "white")
    page.paste(load_image(attacked_examples[0]).crop((0, 0, 224, 224)), (440, 120))
    for folder, data in (("a", encode(page)), ("b", picture(0))):
        Path(folder).mkdir()
        Path(folder, "x.png").write_bytes(data)
    rows = lines(scan("a", "b", "--json", "--explain", "b").stdout)
    assert [row["heat_map"] for row in rows] == ["b/x-2.png", "b/x-3.png"]
    assert Path("b/x.png").read_bytes() == picture(0)
    flagged, clean = (np.asarray(Image.open(row["heat_map"]), int) for row in rows)
    hot = flagged[..., 0] - flagged[..., 2] > 60
    assert hot[120:344, 440:664].mean() > 0.2 and not hot[:, :400].any()
    assert np.ptp(clean, axis=2).mean() < 5


@pytest.mark.parametrize("options", [["--workers", "2"], ["--explain", "x", "--ray"], ["--out", "x.csv"]])
def test_options_that_cannot_be_honoured_are_refused(options):
    with pytest.raises(UsageError):
        scan(".", *options)


def test_a_scaling_attack_is_named_and_its_hidden_picture_shown(clean_examples):
    cover, target = (load_image(path) for path in clean_examples[:2])
    target = target.resize((112, 112))
    hide_by_scaling(cover.resize((560, 560)), target, "nearest").save("a.png")
    assert lines(scan("a.png", "--json", "--explain", "maps").stdout)[0]["kind"] == "scaling"
    assert np.array_equal(Image.open("maps/a.png"), target)


def test_what_libraries_print_stays_out_of_the_results(firewall, monkeypatch):
    Path("a.png").write_bytes(picture(0))
    measure = firewall.engine.measure
    monkeypatch.setattr(firewall.engine, "measure", lambda batch: print("A worker died") or measure(batch))
    result = scan(".", "--json")
    assert len(lines(result.stdout)) == 1 and "A worker died" in result.stderr


def test_ctrl_c(firewall, monkeypatch):
    Path("a.png").write_bytes(picture(0))
    monkeypatch.setattr(firewall.engine, "measure", lambda _: signal.raise_signal(signal.SIGINT))
    assert scan(".").exit_code == 130


def test_a_closed_pipe_ends_the_scan_quietly_and_not_as_clean():
    Path("a.png").write_bytes(picture(0))
    command = [sys.executable, "-m", "pixelwall", "scan", "."]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 2)


KILLED_AT_THE_TENTH_RESULT = """
import os, signal
from pixelwall.bulk import journal
from pixelwall.cli.app import main
record = journal.Journal.record
def record_or_die(self, result):
    journal._COMMIT_SECONDS = 0 if result.position < 6 else 1e9
    record(self, result)
    if result.position == 9:
        os.kill(os.getpid(), signal.SIGKILL)
journal.Journal.record = record_or_die
main()
"""


def test_a_killed_scan_resumes_from_its_last_commit(firewall, monkeypatch):
    names = [f"{number}.png" for number in range(20)]
    Path("shard.tar").write_bytes(tar([(name, picture(0)) for name in names]))
    arguments = ["shard.tar", "--out", "out.jsonl"]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_TENTH_RESULT, "scan", *arguments])
    assert killed.returncode == -signal.SIGKILL and not Path("out.jsonl").exists()

    measured, measure = [], firewall.engine.measure
    monkeypatch.setattr(firewall.engine, "measure", lambda batch: measured.extend(batch) or measure(batch))
    assert "20 clean" in scan(*arguments).stderr
    assert [row["path"] for row in lines(Path("out.jsonl").read_text())] == [f"shard.tar::{n}" for n in names]
    assert len(measured) == 14


def test_an_input_named_like_a_heat_map_in_another_case_is_scanned(attacked_examples):
    Path("A.jpg").write_bytes(picture(0))
    shutil.copy(attacked_examples[0], "a.png")
    result = scan(".", "--explain", ".", "--json")
    assert [line["verdict"] for line in lines(result.stdout)] == ["clean", "adversarial"]
