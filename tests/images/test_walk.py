import os
from pathlib import Path

import pytest
from PIL import Image

from pixelwall import UsageError
from pixelwall.images.formats import sniff
from pixelwall.images.outputs import OutputFolder
from pixelwall.images.walk import find_images, walk
from tests.images.files import encode, noise

PNG = encode(noise(4, 4, 3))


def make(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def names(paths, folder):
    return [str(path.relative_to(folder)) for path in paths]


def test_images_are_found_by_content_or_by_claim(tmp_path):
    images = {".hidden": PNG, "a\nb\udcff": PNG, "broken.JPG": b"<html>", "empty.png": b"", "sub/c.txt": PNG}
    make(tmp_path, images | {"notes.txt": b"BM is short", "._a.png": b"\0\x05\x16\x07", "empty": b""})
    skipped = []
    assert names(find_images(tmp_path, on_skip=skipped.append), tmp_path) == list(images)
    assert len(skipped) == 3


@pytest.mark.parametrize("kind", ["PPM", "ICO", "TGA", "PCX", "QOI", "DIB", "SGI", "DDS", "JPEG2000"])
def test_formats_that_only_other_decoders_read_are_not_passed_over(kind):
    assert sniff(encode(noise(32, 32, 3), kind))


def test_named_files_always_count_and_only_once(tmp_path):
    make(tmp_path, {"notes.txt": b"text", "a.png": PNG})
    paths = [tmp_path / "notes.txt", tmp_path / "absent", tmp_path, tmp_path / "a.png", f"{tmp_path}/"]
    assert sorted(names(find_images(paths), tmp_path)) == ["a.png", "absent", "notes.txt"]


def test_links_loops_and_pipes(tmp_path):
    make(tmp_path, {"in/a.png": PNG, "elsewhere/b.png": PNG})
    for name, target in {"up": ".", "self": "self", "more": "../elsewhere", "gone.png": "absent"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in/pipe")
    assert names(find_images(tmp_path / "in"), tmp_path) == ["in/a.png", "in/gone.png", "in/more/b.png"]


def test_a_folder_that_cannot_be_listed_is_reported(tmp_path, monkeypatch):
    make(tmp_path, {"locked/a.png": PNG, "open/b.png": PNG})
    scandir = os.scandir

    def refusing(folder):  # File modes do not stop root, and CI may run as root.
        if folder.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    found = [(Path(each.path).name, each.error) for each in walk([tmp_path])]
    assert found == [("locked", "the folder cannot be read: Permission denied"), ("b.png", None)]
    with pytest.raises(UsageError, match="locked"):
        list(find_images(tmp_path))


def test_outputs_never_share_a_name(tmp_path):
    sources = ["a/cat.jpg", "b/cat.png", "Cat.gif", "cat-2.png", "é" * 127]
    for _ in range(2):  # A second run replaces the first.
        out = OutputFolder(tmp_path / "out", [])
        saved = [out.save(source, Image.new("RGB", (2, 2))).stem for source in sources]
        assert saved == ["cat", "cat-2", "Cat-3", "cat-2-2", "é" * 100]
    assert len(list((tmp_path / "out").iterdir())) == 5


@pytest.mark.parametrize("given", ["photos/cat.png", "photos/cat.jpg", "photos", ".", "links"])
def test_nothing_is_replaced_among_the_inputs(tmp_path, given):
    make(tmp_path, {"photos/cat.png": PNG, "photos/cat.jpg": PNG, "links/keep": b""})
    (tmp_path / "links/cat.png").symlink_to("../photos/cat.png")
    out = OutputFolder(tmp_path / "photos", [tmp_path / given])
    saved = out.save("cat.jpg", Image.new("RGB", (2, 2)))
    assert (tmp_path / "photos/cat.png").read_bytes() == PNG
    assert out.wrote(saved) and not out.wrote(tmp_path / "photos/cat.png")


def test_only_earlier_results_of_the_same_kind_are_replaced(tmp_path):
    make(tmp_path, {"cat.png": PNG})
    saved = [
        OutputFolder(tmp_path, [], kind).save("cat.jpg", Image.new("RGB", (2, 2)))
        for kind in ("picture", "heat map", "picture")
    ]
    assert [path.stem for path in saved] == ["cat-2", "cat-3", "cat-2"]
    assert (tmp_path / "cat.png").read_bytes() == PNG
    with Image.open(saved[0]) as result:
        assert not result.info
