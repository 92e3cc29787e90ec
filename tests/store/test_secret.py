from concurrent.futures import ThreadPoolExecutor

import pytest

from pixelwall import UsageError
from pixelwall.store.secret import load_secret

SECRET = "0123456789abcdef-ü"


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("PIXELWALL_SECRET", raising=False)


def test_replicas_that_start_together_make_one_private_secret(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(lambda _: load_secret(), range(32)))
    (file,) = (tmp_path / "pixelwall").iterdir()
    assert (len(secret), file.stat().st_mode & 0o777) == (64, 0o600)
    assert load_secret(tmp_path / "another") != secret


def test_a_named_file_comes_before_the_variable_and_that_before_the_default(tmp_path, monkeypatch):
    monkeypatch.setenv("PIXELWALL_SECRET", SECRET)
    assert load_secret() == SECRET
    assert not any(tmp_path.iterdir())
    assert load_secret(tmp_path / "file") != SECRET


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n\r\n", "  {}  "])
def test_a_file_gives_the_same_secret_however_it_was_saved(tmp_path, saved):
    (tmp_path / "file").write_bytes(saved.format(SECRET).encode())
    assert load_secret(tmp_path / "file") == SECRET


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "under 16"), (b"short", "under 16"), (SECRET.encode("utf-16"), "UTF-8")]
)
def test_a_bad_file_is_refused_and_left_alone(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        load_secret(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == data


def test_without_a_writable_home_the_secret_is_random_and_the_log_says_so(tmp_path, caplog):
    (tmp_path / "pixelwall").touch()
    assert load_secret() != load_secret()
    assert "PIXELWALL_SECRET" in caplog.text
