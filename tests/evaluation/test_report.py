import shutil

import pytest
from typer.testing import CliRunner

from pixelwall.cli.app import build_app
from tests.evaluation.bench import write_images
from tests.models.tiny import noisy

NAME = "<script>alert(1)</script> $x^$"
CONFIG = f"""
title = "<b>Mine</b>"
fpr = 0.2
data.d = {{ folder = "clean", attacked = {{ '{NAME}' = "bad" }} }}
defences."\\u001b[31mrough" = {{ kind = "tests.evaluation.bench:Rough" }}
studies.s = {{ kind = "detection", data = "d", attacks = '{NAME}', defences = "\\u001b[31mrough" }}
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_images(folder / "data" / "clean", range(15))
    write_images(folder / "data" / "bad", range(15), noisy)
    (folder / "c.toml").write_text(CONFIG)
    arguments = ["evaluate", folder / "c.toml", "--data", folder / "data", "--out", folder / "out"]
    return CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False), folder / "out"


def test_the_command_prints_the_headline(command):
    result, out = command
    assert result.exit_code == 0
    assert "Recall: 100.0%" in result.stdout
    assert "\x1b" not in result.output
    assert len((out / "images.jsonl").read_text().splitlines()) == 10


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_stands_alone_and_names_stay_text(command):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((command[1] / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.inner_text("h1") == "<b>Mine</b>"
        assert NAME in page.inner_text("h4")
        assert page.locator("script").count() == 0
        widths = [image.evaluate("image => image.naturalWidth") for image in page.locator("img").all()]
        assert len(widths) == 5
        assert all(widths)
