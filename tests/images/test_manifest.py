import pytest

from pixelwall import UsageError
from pixelwall.images.manifest import ManifestRow, read_manifest


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a, é.png").touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "list.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        'path,label,picture\n"in/a, é.png",clean,007\n',
        '\ufeffPath, Label ,Picture,extra\r\n\r\n"in/a, é.png", Clean, 007,1\r\n,,,\r\n',
        "sep=;\nMy pictures\npicture;path;label\n007;in\\a, é.png;clean",
        "path\tlabel\tpicture\rin/a, e\u0301.png\tclean\t007\r",
    ],
)
def test_files_as_people_save_them(read, text, tmp_path):
    assert read(text) == [ManifestRow(path=tmp_path / "in/a, é.png", label="clean", picture="007")]


def test_only_the_path_is_required(read):
    (row,) = read('path\n"in/a, é.png"\n')
    assert (row.picture, row.label) == ("in/a, é.png", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("file,label\nx,clean", "column named path"),
        ("path,path\nx,y", "more than one column"),
        ("path,label\n\n,clean", "line 3: the path is empty"),
        ("path\nabsent.png", "line 2: there is no file 'absent.png'"),
        ("path,label\nin/a, é.png,clean", "line 2: more cells"),
        ('path\n"open', "not valid CSV"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_another_encoding_is_named(read):
    with pytest.raises(UsageError, match="UTF-8"):
        read("path\né", "cp1252")
