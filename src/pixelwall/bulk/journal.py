"""What an unfinished scan has done so far, in SQLite.

Each result is stored under its file and position, so doing work twice cannot double it.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from pixelwall.bulk.scanning import Job, Result
from pixelwall.core.errors import UsageError
from pixelwall.core.verdict import Verdict
from pixelwall.images.walk import Found

_COMMIT_SECONDS = 1.0
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS scan (identity TEXT);
CREATE TABLE IF NOT EXISTS stamps (file BLOB PRIMARY KEY, stamp TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS results (
    file BLOB, position INTEGER, member TEXT, verdict TEXT, PRIMARY KEY (file, position)
) WITHOUT ROWID;
DROP TABLE IF EXISTS walked;
CREATE TABLE walked (turn INTEGER PRIMARY KEY, file BLOB UNIQUE);
"""


class Journal:
    """Locked while open, so that two scans cannot share it."""

    def __init__(self, path: Path, identity: str) -> None:
        """`identity` stands for all that verdicts depend on, other than the files."""
        try:
            self._db = sqlite3.connect(path, timeout=0)
        except sqlite3.Error as error:
            raise UsageError(f"cannot write {str(path)!r}: {error}") from error
        try:
            self._db.executescript(_SETUP)
            recorded = self._db.execute("SELECT identity FROM scan").fetchone()
        except sqlite3.Error as error:
            self._db.close()
            busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            cause = "another scan is using it" if busy else f"{error}; delete it to start again"
            raise UsageError(f"cannot open {str(path)!r}: {cause}") from error
        if recorded not in (None, (identity,)):
            self._db.close()
            raise UsageError(
                f"{str(path)!r} was begun with another detector or release; delete it to start again"
            )
        if recorded is None:
            self._db.execute("INSERT INTO scan VALUES (?)", (identity,))
        self._committed = time.monotonic()
        self.finished_before = 0
        """How many of the files seen by `jobs` an earlier run completed."""

    def jobs(self, files: Iterable[Found]) -> Iterator[Job]:
        """The work that is left. A file that has changed since, or could not be read, is taken again."""
        for found in files:
            key, stamp = os.fsencode(found.path), _stamp(found)
            self._db.execute("INSERT OR IGNORE INTO walked (file) VALUES (?)", (key,))
            if self._db.execute("SELECT stamp FROM stamps WHERE file = ?", (key,)).fetchone() != (stamp,):
                self._db.execute("DELETE FROM results WHERE file = ?", (key,))
                self._db.execute("REPLACE INTO stamps VALUES (?, ?)", (key, stamp))
            query = "SELECT * FROM results WHERE file = ? ORDER BY position DESC LIMIT 1"
            last = next(map(_result, self._db.execute(query, (key,)).fetchall()), None)
            if last is None:
                yield Job(found)
            elif not last.ends_file:
                yield Job(found, last.position + 1)
            elif last.outcome == "error":
                yield Job(found, last.position)
            else:
                self.finished_before += 1

    def record(self, result: Result) -> None:
        verdict = None if result.verdict is None else result.verdict.as_dict()
        # JSON escapes the undecodable bytes of a member's name, which SQLite would refuse.
        row = (os.fsencode(result.file), result.position, json.dumps(result.member), json.dumps(verdict))
        self._db.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", row)
        if time.monotonic() - self._committed > _COMMIT_SECONDS:
            self._db.commit()
            self._committed = time.monotonic()

    def results(self) -> Iterator[Result]:
        """Those of the files that this run walked, in its order."""
        self._db.commit()
        query = "SELECT results.* FROM walked CROSS JOIN results USING (file) ORDER BY turn, position"
        return map(_result, self._db.execute(query))

    def close(self) -> None:
        self._db.commit()
        self._db.close()


def _stamp(found: Found) -> str:
    try:
        status = Path(found.path).stat()
    except OSError, ValueError:
        return "absent"
    # Unlike the modification time, the change time cannot be set back.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {found.explicit}"


def _result(row: tuple[bytes, int, str, str]) -> Result:
    file, position, member, verdict = row
    fields = json.loads(verdict)
    return Result(os.fsdecode(file), position, json.loads(member), Verdict(**fields) if fields else None)
