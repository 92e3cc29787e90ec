import sys
import tarfile

import pytest

from pixelwall.bulk.archives import tar_images
from pixelwall.bulk.scanning import Job, entries_of
from pixelwall.images.limits import Limits
from pixelwall.images.walk import Found
from tests.bulk.shards import picture, tar

A, B = picture(1), picture(2)


def contents(path, start=0):
    """Each member with its bytes, then why the shard failed, if it did."""
    *members, (end, _) = entries_of(Job(Found(str(path), explicit=True), start))
    assert [result.position for result, _ in members] == list(range(start, end.position))
    return [
        (result.member, source) for result, source in members
    ], end.verdict is not None and end.verdict.reason


@pytest.mark.parametrize(("name", "mode"), [("x", "w"), ("x.tgz", "w:gz"), ("x.tar.xz", "w:xz")])
def test_tar_members_are_found_by_content(tmp_path, name, mode):
    images = [("../a.png", A), ("../a.png", B), ("x" * 200, A), ("empty.jpg", b"")]
    (path := tmp_path / name).write_bytes(tar([("a.json", b"{}"), *images], mode))
    assert contents(path) == (images, False)
    assert contents(path, start=3) == (images[3:], False)


def test_joined_tars_are_read_to_the_end(tmp_path):
    (path := tmp_path / "x.tar").write_bytes(tar([("a", A)]) + tar([("b", B)]))
    assert contents(path) == ([("a", A), ("b", B)], False)


@pytest.mark.parametrize(
    "damage", ["cut between members", "cut in a header", "cut in a member", "bad header"]
)
def test_a_damaged_tar_gives_what_it_can_and_an_error(tmp_path, damage):
    data = tar([("a.png", A), ("b.png", B)])
    second = data.index(b"b.png")
    (path := tmp_path / "x.tar").write_bytes(
        {
            "cut between members": data[:second],
            "cut in a header": data[: second + 100],
            "cut in a member": data[: second + 600],
            "bad header": data.replace(b"b.png", b"c.png"),
        }[damage]
    )
    members, failure = contents(path)
    assert members == [("a.png", A)] and "truncated or corrupt" in failure


def test_oversized_members_and_headers_are_not_read(tmp_path):
    (path := tmp_path / "x.tar").write_bytes(tar([("big.png", A + b"!"), ("a.png", A)]))
    found = dict(tar_images(str(path), Limits(bytes=len(A))))
    assert "too large" in str(found["big.png"]) and found["a.png"] == A
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    path.write_bytes(tar([("a.png", A)]) + header.tobuf())
    assert "a header of" in contents(path)[1]


def test_an_image_named_like_a_shard_is_still_scanned(tmp_path):
    for name in ("x.tar", "x.parquet"):
        (path := tmp_path / name).write_bytes(A)
        assert [source for _, source in entries_of(Job(Found(str(path))))] == [str(path)]


def test_a_shard_without_images_is_skipped_unless_it_was_named(tmp_path):
    (path := tmp_path / "x.tar").write_bytes(tar([("a.txt", b"text")]))
    assert [result.outcome for result, _ in entries_of(Job(Found(str(path))))] == ["skipped"]
    assert contents(path) == ([], "the shard holds no images")


def test_parquet_columns_at_any_depth(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"digest": b"\xff\x0a", "text": "binary", "data": None, "turns": []} for _ in range(70)]
    rows[0]["data"], rows[1]["data"], rows[69]["data"] = b"broken", A, b""
    rows[40]["turns"] = [{"shot": None}, {"shot": B}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "x.parquet", row_group_size=50)
    expected = [("data[0]", b"broken"), ("data[1]", A), ("turns[40][1].shot", B), ("data[69]", b"")]
    assert contents(path) == (expected, False)
    path.write_bytes(path.read_bytes()[:-20])
    assert "truncated or corrupt" in contents(path)[1]


@pytest.mark.parametrize("saved_as", ["parquet", "arrow"])
def test_hugging_face_image_columns(tmp_path, saved_as):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(photo=datasets.Image(), more=datasets.List(datasets.Image()))
    rows = {"photo": [{"bytes": A}, None], "more": [[], [{"bytes": b"broken"}]]}
    data = datasets.Dataset.from_dict(rows, features)
    data.to_parquet(tmp_path / "x.parquet") if saved_as == "parquet" else data.save_to_disk(tmp_path)
    (path,) = tmp_path.glob(f"*.{saved_as}")
    assert contents(path) == ([("photo[0]", A), ("more[1][0]", b"broken")], False)


def test_a_cell_that_only_names_a_file(tmp_path):
    pyarrow, feather = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.feather")
    cells = [{"bytes": None, "path": "a.png"}, {"bytes": B, "path": "b.png"}]
    feather.write_feather(pyarrow.table({"x": cells}), tmp_path / "x.feather")
    assert contents(tmp_path / "x.feather") == ([("x[0]", tmp_path / "a.png"), ("x[1]", B)], False)


def test_without_pyarrow_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (path := tmp_path / "x.parquet").write_bytes(b"PAR1")
    assert "pixelwall[parquet]" in contents(path)[1]


def test_a_shard_inside_a_shard_is_an_error(tmp_path):
    (path := tmp_path / "x.tar").write_bytes(tar([("a", A), ("inner", tar([("b", B)])), ("c.parquet", b"")]))
    failed = [result.member for result, _ in entries_of(Job(Found(str(path)))) if result.outcome == "error"]
    assert failed == ["inner", "c.parquet"]
