import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from pixelwall.core.errors import UsageError
from pixelwall.fitting.shipped import corpus
from pixelwall.fitting.shipped.sources import Source, fetch, find


def scene(seed, size=(320, 240)):
    cells = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


@pytest.fixture
def gathered(tmp_path, monkeypatch):
    """Gathers packages given as {source: {file name: picture}}, and lists what was written."""

    def gather(packages):
        for source, pictures in packages.items():
            (tmp_path / source.package).mkdir()
            for name, picture in pictures.items():
                picture.save(tmp_path / source.package / name)
        monkeypatch.setattr(corpus, "SOURCES", tuple(packages))
        monkeypatch.setattr(corpus, "read_manifest", lambda path: [])
        corpus.gather(tmp_path, tmp_path, tmp_path / "corpus", seed=0)
        return sorted((tmp_path / "corpus").glob("*/*/*"))

    return gather


def test_an_archive_is_searched_like_a_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "textures.pk3", "w") as archive:
        archive.writestr("rock1.png", encoded(scene(0, (200, 200))))
        archive.writestr("rock2.png", encoded(scene(0)))
        archive.writestr("sand_normal.png", encoded(scene(1)))
        archive.writestr("icon.png", encoded(scene(2, (64, 64))))
    found = find(Source("game", "texture", r"pk3/(?P<picture>[a-z]+).*\.png$"), tmp_path)
    assert found == [("game/rock/0", encoded(scene(0)))]


def test_an_animation_gives_only_its_first_frame(tmp_path):
    scene(0).save(tmp_path / "clip.webp", save_all=True, append_images=[scene(1)], lossless=True)
    (found,) = find(Source("clips", "generated art"), tmp_path)
    picture = Image.open(io.BytesIO(found.data))
    assert not picture.is_animated
    assert picture.convert("RGB").tobytes() == scene(0).tobytes()


@pytest.mark.parametrize("package", ["pictures", "pictures==1.0", "pictures@1.0"])
def test_a_failed_download_leaves_nothing_behind(package, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(UsageError, match="cannot fetch pictures"):
        fetch(package, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_copy_under_another_name_never_lands_in_another_split(gathered):
    originals = {f"{seed}.jpg": scene(seed) for seed in range(30)}
    copies = {f"copy{seed}.jpg": scene(seed, (260, 200)).convert("L") for seed in range(30)}
    files = gathered({Source("a", "photo"): originals, Source("b", "photo"): copies})
    splits = {seed: [] for seed in range(30)}
    thumbnails = np.stack([np.asarray(scene(seed).convert("L").resize((12, 12)), float) for seed in splits])
    for file in files:
        thumbnail = np.asarray(Image.open(file).convert("L").resize((12, 12)))
        splits[np.abs(thumbnails - thumbnail).sum((1, 2)).argmin()].append(file.parts[-3])
    assert all(found == ["fit", "fit"] or len(found) == 1 for found in splits.values())
    assert len({found[0] for found in splits.values()}) > 2


def test_photos_are_sorted_by_size_and_fitted_as_crops(gathered):
    photos = {"big.jpg": scene(0, (2400, 1800)), "small.png": scene(1, (900, 600))}
    files = gathered({Source("a", "photo", fit_only=True): photos})
    assert [file.parts[-3:-1] for file in files] == [("fit", "large photo")] * 6 + [("fit", "photo")] * 2
    assert {Image.open(file).size for file in files} == {(288, 288)}
